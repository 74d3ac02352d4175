"""Model families that are not built in, traced through transformers and the torch front end."""
