"""A step of a model that transformers builds from its configuration, with no weights."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto as auto

from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._options.model import Options
from op_cost_tracer._public.report import Report
from op_cost_tracer._software.software import resolve_software
from op_cost_tracer._steps.fallback.skipped_work import skipped_work
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import META, DataDependentError
from op_cost_tracer.torch._trace import TracedCall
from op_cost_tracer.torch.replay.blocks import UnlikeBlocks

_LABELLED = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


class _Refusal(ValueError):
    """An error whose message already says what to do."""


def trace_config(name: str, where: str, config: dict[str, Any], options: Options) -> Report:
    try:
        with _quiet_and_offline():
            report, rules = _ReferenceStep(config, options).trace(name)
    except _Refusal as error:
        raise ValueError(f"{where} {error}") from None
    except DataDependentError as error:
        raise ValueError(
            f"{where} cannot be traced: {str(error).removeprefix('trace: ').partition(', but')[0]}. "
            "Pass its other parts to op_cost_tracer.torch.trace."
        ) from error
    except Exception as error:  # a model's own checks raise every kind
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise ValueError(
            f"{where} failed in transformers ({type(error).__name__}: {cause}). Correct the "
            "configuration, or build the model yourself and pass it to op_cost_tracer.torch.trace."
        ) from error
    rules.warn()
    return report


@contextlib.contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some models fetch a part of their configuration, or kernels, as they are built."""
    hub, logging = huggingface_hub.constants, transformers.logging
    before = hub.HF_HUB_OFFLINE, hub_kernels._kernels_enabled, logging.get_verbosity()
    hub.HF_HUB_OFFLINE, hub_kernels._kernels_enabled = True, lambda: False
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub.HF_HUB_OFFLINE, hub_kernels._kernels_enabled = before[:2]
        logging.set_verbosity(before[2])


def _model_class(config: Any, given: dict[str, Any]) -> Any:
    family = config.model_type
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and getattr(found, "config_class", None) is type(config):
            return found
    encodes = family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not given.get("is_decoder")
    labelled = "id2label" in given or "num_labels" in given
    for names, wanted in (
        (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, True),
        (auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, True),
        (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, True),
        (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, not encodes),
        (auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, labelled),
        (auto.MODEL_MAPPING_NAMES, True),
    ):
        if wanted and (name := names.get(family)):
            return getattr(transformers, name if isinstance(name, str) else name[0])
    raise _Refusal('has no model of its own. Name a class under "architectures".')


class _ReferenceStep:
    def __init__(self, given: dict[str, Any], options: Options) -> None:
        self.options, self.dtype = options, getattr(torch, options.dtype)
        self.training = options.mode == "train"
        self._fake = _compat.FakeTensorMode()
        self.config = transformers.CONFIG_MAPPING[given["model_type"]].from_dict(given)
        kind = _model_class(self.config, given)
        self.accepts = inspect.signature(kind.forward).parameters
        self.assumptions = [f"The model is transformers' {kind.__name__}."]
        self.generates = kind.can_generate() and kind.main_input_name == "input_ids"
        self.has_decoder = "decoder_input_ids" in self.accepts
        if options.mode in ("prefill", "decode") and (not self.generates or self.has_decoder):
            raise _Refusal(
                f"is no decoder-only language model, so it has no {options.mode} mode. "
                "Use forward or train."
            )
        self.seq: int | None = None
        self.audio = False
        self.inputs = self._inputs(kind.main_input_name)

        attention = "sdpa" if options.attention == "flash" and kind._supports_sdpa else "eager"
        with META:
            self.model = kind._from_config(
                self.config,
                dtype=torch.float32 if self.training else self.dtype,
                # Left to itself, transformers takes sdpa for each part that has it.
                attn_implementation=None if attention == "sdpa" else attention,
            )
        attends = any("Attention" in type(module).__name__ for module in self.model.modules())
        if attends and attention == "eager" and options.attention == "flash":
            self.assumptions.append(
                "transformers has no fused attention for it: scores are stored."
            )
        self._move_to_cpu()
        self.model.train(self.training)
        if self.training and options.remat == "full":
            if not kind.supports_gradient_checkpointing:
                raise _Refusal("has no checkpointing in transformers. Leave remat out.")
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def _empty(self, *shape: int, dtype: Any = torch.long) -> Any:
        return _compat.fake_on_cpu(self._fake, torch.empty(shape, dtype=dtype, device=META))

    def _move_to_cpu(self) -> None:
        """Replace meta tensors by fake CPU ones, because autocast ignores the meta device."""
        moved: dict[Any, Any] = {}
        for module in self.model.modules():
            parameters, buffers = _compat.tensor_tables(module)
            for table in (parameters, buffers):
                for key, tensor in table.items():
                    if tensor is not None and tensor.is_meta:
                        if tensor not in moved:
                            fake = _compat.fake_on_cpu(
                                self._fake, tensor, parameter=table is parameters
                            )
                            moved[tensor] = fake.requires_grad_(tensor.requires_grad)
                        table[key] = moved[tensor]

    def _length(self) -> int:
        text = self.config.get_text_config()
        most = getattr(text, "max_position_embeddings", None)
        most = most or getattr(text, "max_target_positions", None) or 0
        learned = most > 0 and not getattr(text, "rope_parameters", None)
        try:
            self.seq = self.options.length(most if learned else 0)
        except ValueError as error:
            raise _Refusal(f"cannot take these options: {error}") from None
        return self.seq

    def _audio_shape(self) -> tuple[int, ...]:
        config = self.config
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):  # a spectrogram
            return config.max_length, config.num_mel_bins
        samples = self.options.seq or getattr(config, "sampling_rate", 16_000)
        self.assumptions.append(f"The input is {samples:,} samples of audio.")
        self.audio = True
        is_codec = hasattr(config, "codebook_size")
        return (getattr(config, "audio_channels", 1), samples) if is_codec else (samples,)

    def _inputs(self, main: str) -> dict[str, Any]:
        config, batch = self.config, self.options.batch
        inputs = {}
        if main == "input_ids":
            inputs[main] = self._empty(batch, self._length())
        elif main == "input_features" and hasattr(config, "max_source_positions"):
            frames = 2 * config.max_source_positions
            inputs[main] = self._empty(batch, config.num_mel_bins, frames, dtype=self.dtype)
        elif main == "input_values":
            inputs[main] = self._empty(batch, *self._audio_shape(), dtype=self.dtype)
        elif main != "pixel_values":
            raise _Refusal(
                f"takes {main}, whose shape its configuration does not give. Build the model and "
                "its input yourself, and pass them to op_cost_tracer.torch.trace."
            )
        if main == "pixel_values" or ("pixel_values" in self.accepts and not self.generates):
            vision = getattr(config, "vision_config", None) or config
            size: Any = getattr(vision, "image_size", None) or 224
            shape = (
                getattr(vision, "num_channels", 3),
                *([size] * 2 if isinstance(size, int) else size),
            )
            inputs["pixel_values"] = self._empty(batch, *shape, dtype=self.dtype)
            self.assumptions.append(f"Images are {'×'.join(map(str, shape))}.")
        elif "pixel_values" in self.accepts:
            self.assumptions.append("The input is text alone.")
        if self.has_decoder:
            inputs["decoder_input_ids"] = self._empty(batch, self._length())
            self.assumptions.append(f"The decoder takes {self.seq:,} tokens.")
        if self.seq is None and self.options.seq is not None and not self.audio:
            raise _Refusal("takes images, so seq means nothing. Leave it out, and set image_size.")
        return inputs

    def trace(self, name: str) -> tuple[Report, RuleSet]:
        options = self.options
        # A decoding step reads what the prefill left in the cache of every block.
        replays = not options.unroll and options.mode != "decode"
        try:
            report, rules = self._run((True,) if replays else ())
        except (AttributeError, LookupError, TypeError, UnlikeBlocks):
            if not replays:
                raise
            report, rules = self._run(())  # a block needed what one that was left out stores
        size = f" × {self.seq} tokens" if self.seq else ""
        if options.remat != "none" and not self.training:
            self.assumptions.append(f"remat changes nothing in {options.mode} mode.")
        return dataclasses.replace(
            report,
            name=f"{name}, {options.mode}, batch {options.batch}{size}",
            tokens=self.seq and options.batch * (1 if options.mode == "decode" else self.seq),
            mode=options.mode,
            assumptions=self.assumptions + report.assumptions,
            doubts=[
                *report.doubts,
                *skipped_work(
                    self.config.get_text_config().to_dict(), report, options.mode, self.seq or 0
                ),
            ],
        ), rules

    def _run(self, repeat: tuple[Any, ...]) -> tuple[Report, RuleSet]:
        rules = RuleSet(strict=False)
        software = resolve_software(self.options.software or "torch-eager")
        run, mode = TracedCall(rules, repeat, software), self.options.mode
        caches = mode in ("prefill", "decode")
        flags = {"use_cache": caches, **({"logits_to_keep": 1} if caches else {})}
        flags = {key: value for key, value in flags.items() if key in self.accepts}

        def infer(model: Any, inputs: dict[str, Any]) -> Any:
            return model(**inputs, **flags)

        def decode(model: Any, inputs: dict[str, Any]) -> Any:
            tokens, state = inputs["input_ids"], {}
            if tokens.shape[1] > 1:
                output = model(input_ids=tokens[:, :-1], **flags)
                state = {key: output[key] for key in output if key in self.accepts}
                del output
                if not state:
                    raise _Refusal("keeps no cache, so it has no decode mode. Use forward.")
                for cache in state.values():
                    _compact(cache)
            run.tape.restart("cache")
            return model(input_ids=tokens[:, -1:], **state, **flags)

        def train(model: Any, inputs: dict[str, Any], optimizer: Any) -> None:
            with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
                loss = self._loss(model, inputs, flags)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        with torch.inference_mode(False), torch.set_grad_enabled(self.training):
            if self.training:
                return run.report(train, (self.model, self.inputs, self._adam()), {}), rules
            step = decode if mode == "decode" else infer
            return run.report(step, (self.model, self.inputs), {}), rules

    def _loss(self, model: Any, inputs: dict[str, Any], flags: dict[str, Any]) -> Any:
        if type(model).__name__.endswith(_LABELLED):
            labels = inputs.get("decoder_input_ids", inputs.get("input_ids"))
            return model(**inputs, **flags, labels=labels).loss
        # Other heads have too many kinds of label, and a loss costs little.
        outputs = [value for value in model(**inputs, **flags).values() if torch.is_tensor(value)]
        return sum(output.float().mean() for output in outputs if output.requires_grad)

    def _adam(self) -> Any:
        """An AdamW with the state that it has after its first step."""
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(parameters, fused=True)
        for parameter in parameters:
            moments = (self._empty(*parameter.shape, dtype=parameter.dtype) for _ in range(2))
            optimizer.state[parameter].update(
                zip(("exp_avg", "exp_avg_sq"), moments, strict=True), step=torch.ones(())
            )
        return optimizer


def _compact(cache: Any) -> None:
    """After a prefill, a windowed layer's cache is a view that keeps the whole context alive."""
    for layer in getattr(cache, "layers", ()):
        if getattr(layer, "is_sliding", False) and torch.is_tensor(getattr(layer, "keys", None)):
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
