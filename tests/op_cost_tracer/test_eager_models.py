"""Built-in models under PyTorch: against published fine-tunes, and against transformers' own model."""

import pickle
import subprocess
import sys

import pytest
from op_cost.fine_tunes import FINE_TUNES
from op_cost_tracer import trace_model
from op_cost_tracer._options.presets import PRESETS

QLORA = {"mode": "train", "lora": 16, "weight_dtype": "int4", "remat": "full", "seq": 4096}


def test_lora_runs_under_transformers_unless_told_otherwise():
    options = ({}, {"lora": 8}, {"lora": 8, "software": "xla"})
    names = [trace_model("gpt2", mode="train", seq=8, **own).software.name for own in options]
    assert names == ["xla", "transformers", "xla"]


def test_mistrals_qlora_does_not_fit_a_4090():
    report = trace_model("mistral-7b", batch=8, lora_targets="q,k,v,o", **QLORA)
    assert report.peak_memory == pytest.approx(28.4e9, rel=0.05)  # in fms-acceleration's benchmarks
    assert not report.predict("rtx-4090").fits


@pytest.mark.one_version
def test_the_verdict_names_fused_kernels_where_they_make_it_fit():
    flags = "mistral-7b --mode train --lora 16 --weight-dtype int4 --remat full --batch 8 --seq 4k"
    command = [
        sys.executable,
        "-m",
        "op_cost_tracer",
        "report",
        *flags.split(),
        "--hardware",
        "4090",
    ]
    text = " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "It fits with --kernels fused --loss-chunks 8" in text
    assert "use_liger_kernel=True" in text
    advised = trace_model("mistral-7b", batch=8, kernels="fused", loss_chunks=8, **QLORA)
    assert advised.predict("rtx-4090").fits


@pytest.mark.one_version
def test_python_gives_the_same_advice_even_when_the_software_file_is_gone(tmp_path):
    path = tmp_path / "ours.toml"
    path.write_text('base = "transformers"')
    report = trace_model("mistral-7b", batch=8, software=path, **QLORA)
    path.unlink()
    report = pickle.loads(pickle.dumps(report))
    text = " ".join(str(report.on("rtx-4090")).split())
    assert "It fits with --kernels fused --loss-chunks 8" in text
    assert "use_liger_kernel=True" in text
    assert "It fits with" not in str(report.on("h100-sxm"))


@pytest.mark.one_version
@pytest.mark.parametrize("row", [2, 3, 8, 12])
def test_published_fine_tunes(row):
    run = FINE_TUNES[row]
    report = run.trace()
    estimate = report.predict(run.hardware)
    assert estimate.fits == (run.seconds is not None)
    if run.seconds:
        assert report.peak_memory == pytest.approx(run.peak_bytes, rel=0.08)
        assert estimate.seconds == pytest.approx(run.seconds, rel=0.15)


def test_compiled_layers_leave_the_logits_in_float32():
    step = {"mode": "train", "batch": 16, "seq": 8192, "mesh": {"fsdp": 8}, "remat": "dots"}
    report = trace_model("llama-3.1-8b", software="torch-compile", **step)
    reserved = 77 * 2**30  # by torchtitan's allocator, which is more than it uses
    assert 0.8 * reserved < report.peak_memory < reserved


def test_alternate_recomputes_every_second_projection():
    def recomputed(**options):
        report = trace_model("llama-3.2-1b", mode="train", seq=128, **options)
        return report.by("phase")["recompute"].matmul_flops

    keys, out, up = 2048 * 512, 2048 * 2048, 2048 * 8192
    extra = recomputed(remat="alternate") - recomputed(remat="dots")
    assert extra == 16 * 2 * 128 * (keys + out + up)
    assert recomputed(remat="dots", software="torch-compile") == recomputed(remat="alternate")


@pytest.mark.parametrize("model", ["gpt2", "qwen3-30b-a3b", "gemma-2-9b", "phi-3-mini"])
def test_eager_kernels_change_no_matmul(model):
    step = {"mode": "train", "seq": 64, "batch": 2, "lora": 4, "mesh": {"tp": 2}}
    fused, eager = (trace_model(model, kernels=kind, **step) for kind in ("fused", "eager"))
    assert eager.total.matmul_flops == fused.total.matmul_flops
    assert eager.total.bytes_moved > fused.total.bytes_moved


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("model", "remat"), [("llama-3.2-1b", "none"), ("qwen3-0.6b", "full")])
def test_the_preset_agrees_with_transformers_own_model(model, remat):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    import transformers
    from op_cost_tracer.torch import trace

    config = PRESETS[model] | {"num_hidden_layers": 6, "vocab_size": 8192, "use_cache": False}
    with torch.device("meta"):
        own = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).train()
        ids = torch.zeros(8, 2048, dtype=torch.long)
    if remat == "full":
        own.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        outputs = own(input_ids=ids, labels=ids)
        outputs.loss.backward()

    theirs = trace(step)()
    options = {"batch": 8, "remat": remat, "weight_dtype": "bf16", "optimizer": "sgd"}
    ours = trace_model(config, mode="train", software="transformers", **options)
    assert ours.peak_memory == pytest.approx(theirs.peak_memory, rel=0.08)
    assert ours.total.bytes_moved == pytest.approx(theirs.total.bytes_moved, rel=0.15)
    seconds = [report.predict("h100-sxm").seconds for report in (ours, theirs)]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.1)
