"""What users choose. Each option is declared once, and its flag and keyword come from that."""
