"""Traces of compiled training steps, against Inductor on the CPU. It needs a C++ compiler.

Run `python tools/bench/op_cost/torch_compile.py`. The baseline is the trace of the eager step.
"""

import gc
import logging
import statistics

import torch
import transformers
from op_cost_tracer.torch import trace
from torch import nn
from torch._functorch import config as autograd_config
from torch._inductor import config, metrics

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "vocab_size": 2000}


def layers(make, x):
    model = nn.Sequential(*(layer for _ in range(3) for layer in make()))
    return model, lambda: model(x).square().mean()


def convolution():
    return nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()


def perceptron():
    return nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 128)


def language(family, kind, attention, dtype=torch.float32, **sizes):
    settings = transformers.AutoConfig.for_model(family, use_cache=False, **sizes)
    model = kind.from_config(settings, attn_implementation=attention).to(dtype).train()
    tokens = torch.zeros(4, 256, dtype=torch.long)
    return model, lambda: model(tokens, labels=tokens).loss


CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
PROGRAMS = {
    "convolutions": lambda: layers(convolution, torch.randn(8, 32, 32, 32)),
    "perceptron": lambda: layers(perceptron, torch.randn(2048, 128)),
    "Llama": lambda: language("llama", CAUSAL, "sdpa", torch.bfloat16, **SIZES),
    "GPT-2": lambda: language(
        "gpt2", CAUSAL, "eager", n_embd=128, n_layer=2, n_head=4, vocab_size=2000
    ),
    "BERT": lambda: language("bert", MASKED, "eager", **SIZES),
}


def real_figures(step):
    """The most bytes that a step allocates, and Inductor's count of the bytes that it moves."""
    torch.compiler.reset()
    metrics.reset()
    with config.patch(fx_graph_cache=False), autograd_config.patch(enable_autograd_cache=False):
        step()
    gc.collect()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return int(changes.cumsum(0).max()), metrics.num_bytes_accessed


def traced_figures(step):
    report = trace(step)()
    allocated = sum(row.bytes for row in report.at_peak if row.kind != "argument")
    return allocated, report.total.bytes_moved


def errors(model, loss):
    """In the peak and in the bytes, for the compiled trace and then for the eager one."""

    def step_of(fn):
        return lambda: (fn().backward(), model.zero_grad())

    compiled = step_of(torch.compile(loss))
    ours = *traced_figures(compiled), *traced_figures(step_of(loss))
    return [a / b - 1 for a, b in zip(ours, 2 * real_figures(compiled), strict=True)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch._logging.set_logs(inductor_metrics=True)  # without which Inductor counts no bytes
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda _: False)
    print(f"{'':14}{'peak':>8}{'bytes':>8}{'eager peak':>12}{'eager bytes':>12}")
    rows = {name: errors(*build()) for name, build in PROGRAMS.items()}
    rows["median size"] = [statistics.median(map(abs, c)) for c in zip(*rows.values(), strict=True)]
    for name, row in rows.items():
        print("{:14}{:+8.0%}{:+8.0%}{:+12.0%}{:+12.0%}".format(name, *row))
