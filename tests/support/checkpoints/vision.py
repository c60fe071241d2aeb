"""Tiny seeded models that take images, with their processors, and images for them."""

import base64
import io
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.checkpoints import block_heads, drafters, reference
from tests.support.checkpoints.architectures import assert_equal_to
from tests.support.checkpoints.families import EXPERTS, save_qwen3_5
from tests.support.checkpoints.models import HIDDEN, VOCAB, save_target

WORDS = 80  # The special tokens come after these.
TILE_TOKENS = 16  # of Gemma's, which are more than fit the end of some chunks
_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_GEMMA = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
_IDEFICS = ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
_SIGLIP |= {"num_attention_heads": 2}
_GRID = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_GRID |= {"out_hidden_size": HIDDEN}
_QWEN3 = _GRID | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_SECTIONS = {"mrope_section": [4, 2, 2]}


class Family(NamedTuple):
    model: str  # its class in `transformers`
    text_type: str
    vision: dict
    rope: dict | None = None


FAMILIES = {
    "qwen3_5": Family("Qwen3_5", "", _QWEN3 | {"deepstack_visual_indexes": []}),
    "qwen2_5_vl": Family(
        "Qwen2_5_VL", "qwen2", _GRID | {"window_size": 16, "fullatt_block_indexes": [1]}, _SECTIONS
    ),
    "qwen3_vl": Family("Qwen3VL", "qwen3", _QWEN3, _SECTIONS | {"mrope_interleaved": True}),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoe", "qwen3_moe", _QWEN3, _SECTIONS | {"mrope_interleaved": True}
    ),
    "gemma3": Family(
        "Gemma3", "gemma3_text", _SIGLIP | {"image_size": 32, "vision_use_head": False}
    ),
    "smolvlm": Family("Idefics3", "llama", _SIGLIP | {"image_size": 16}),
}


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height // 3, width // 3, 3))
    return Image.fromarray(pixels.astype("uint8")).resize((width, height))


def as_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return data_url(file.getvalue())


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_about(question, *urls):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]


def tokenizer(specials, **roles):
    names = [*(f"w{n}" for n in range(WORDS)), *specials, "\n", "\n\n", "\n\n\n", "\n\n\n\n"]
    names += [f"w{n}" for n in range(len(names), VOCAB)]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, unk_token="w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    words.add_special_tokens(specials)
    words.add_tokens([name for name in names if name.isspace()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=roles)


def make_processor(config, most_pixels=64 * 96):
    """Return one that suits the config at any size, and what marks an image in a prompt."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        roles = dict(zip(("boi_token", "image_token", "eoi_token"), _GEMMA, strict=True))
        size = dict.fromkeys(("height", "width"), vision.image_size)
        parts = transformers.Gemma3ImageProcessor(size=size), tokenizer(_GEMMA, **roles)
        return transformers.Gemma3Processor(*parts, None, config.mm_tokens_per_image), _GEMMA[0]
    if config.model_type == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        parts = transformers.Idefics3ImageProcessor(**sizes), tokenizer(_IDEFICS)
        return transformers.Idefics3Processor(*parts, image_seq_len=4), _IDEFICS[1]
    sizes = {"shortest_edge": 4 * vision.patch_size**2, "longest_edge": most_pixels}
    sizes = {"size": sizes, "patch_size": vision.patch_size}
    name = "Qwen2_5_VL" if config.model_type == "qwen2_5_vl" else "Qwen3VL"
    videos = getattr(transformers, f"{name.replace('_5_', '')}VideoProcessor")(**sizes)
    parts = transformers.Qwen2VLImageProcessor(**sizes), tokenizer(_QWEN), videos
    return getattr(transformers, f"{name}Processor")(*parts), "".join(_QWEN[:3])


def special_ids(name):
    if name == "gemma3":
        ids = {"boi_token_index": WORDS, "image_token_index": WORDS + 1}
        return ids | {"eoi_token_index": WORDS + 2}
    if name == "smolvlm":
        return {"image_token_id": WORDS + 1}
    roles = "vision_start", "image", "vision_end", "video"
    return {f"{role}_token_id": WORDS + n for n, role in enumerate(roles)}


class VisionModel(NamedTuple):
    folder: Path
    text: Path  # its language model alone, on which heads are trained
    model: object  # in `transformers`
    processor: object
    marker: str

    def prompt(self, *parts):
        """Each part is an image, or a number of words."""
        pieces = [
            "".join(f" w{2 + (7 * n + index) % 70}" for n in range(each))
            if isinstance(each, int)
            else self.marker
            for index, each in enumerate(parts)
        ]
        images = [each for each in parts if not isinstance(each, int)]
        # `transformers` would read Qwen3.5's tokenizer back as one of another class.
        tokens = self.processor.tokenizer.encode(text := "".join(pieces))
        media = {"image": images} if images else {}
        return {"prompt_token_ids": tokens, "prompt": text, "multi_modal_data": media}

    def run(self, prompt, tokens, **options):
        """Run `transformers` on the prompt, and on the tokens that follow it in `tokens` [1, n]."""
        images = prompt["multi_modal_data"].get("image")
        inputs = dict(self.processor(text=prompt["prompt"], images=images, return_tensors="pt"))
        own = inputs.pop("input_ids")
        assert own.tolist() == tokens[:, : own.shape[1]].tolist()
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.nn.functional.pad(inputs[key], (0, tokens.shape[1] - own.shape[1]))
        del inputs["attention_mask"]
        # `transformers` would take any placeholder in the answer for a part of an image.
        assert not (tokens[0, own.shape[1] :] == WORDS + 1).any()
        self.model.model.rope_deltas = None
        return self.model(tokens, **inputs, **options)

    def assert_equal(self, answers):
        for answer in answers:
            assert_equal_to(lambda *args, a=answer, **kw: self.run(a.given, *args, **kw), [answer])

    @contextmanager
    def seeing(self, answer):
        """Within this, the reference drafters get the states of a target that saw the images."""

        def run_target(_, tokens, aux_layer_ids):
            body, seen = _body(self.model), {}
            entries = [*body.layers, body.norm]
            hooks = [
                entries[n].register_forward_pre_hook(lambda _, a, n=n: seen.update({n: a[0]}))
                for n in aux_layer_ids
            ]
            hooks.append(body.norm.register_forward_hook(lambda *a: seen.update(final=a[2])))
            logits = self.run(answer.given, tokens).logits
            for hook in hooks:
                hook.remove()
            return torch.cat([seen[n] for n in aux_layer_ids or ["final"]], -1), logits

        with (
            patch.object(reference, "run_target", run_target),
            patch.object(drafters, "run_target", run_target),
            patch.object(block_heads, "run_target", run_target),
        ):
            yield


def _body(model):
    return getattr(model.model, "text_model", None) or model.model.language_model


def _save_text(name, folder):
    if name == "qwen3_5":
        return save_qwen3_5(folder)
    options = {"num_hidden_layers": 4, "tie_word_embeddings": name == "gemma3", "pad_token_id": 0}
    if name == "gemma3":
        options |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
        options |= {"sliding_window": 12, "query_pre_attn_scalar": 8}
    options |= (
        EXPERTS | {"norm_topk_prob": True, "moe_intermediate_size": 24} if "moe" in name else {}
    )
    return save_target(folder, FAMILIES[name].text_type, **options)


def _as_published(file):
    """vLLM reads the published layouts of Gemma's tower and of Qwen's experts, and no later one."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): (
            tensor.mT.contiguous() if ".experts." in name else tensor
        )
        for name, tensor in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})


@cache
def make_vision_model(name, root):
    family, folder = FAMILIES[name], root / name
    text = _save_text(name, root / f"{name}-text")
    language = reference.load_target(str(text))
    if not language.config.tie_word_embeddings:  # No answer is to have a special token.
        language.lm_head.weight[WORDS:] = 0
    text_config = deepcopy(language.config.to_dict())
    if family.rope:
        text_config["rope_parameters"] |= family.rope
        del text_config["model_type"]
    options = {"gemma3": {"mm_tokens_per_image": TILE_TOKENS}, "smolvlm": {"pad_token_id": 0}}
    build = getattr(transformers, f"{family.model}ForConditionalGeneration")
    config = build.config_class(
        text_config=text_config,
        vision_config=dict(family.vision),
        tie_word_embeddings=language.config.tie_word_embeddings,
        **special_ids(name) | options.get(name, {}),
    )
    torch.manual_seed(0)
    model = build(config).float().eval().requires_grad_(False)
    for tensor in model.parameters():
        tensor += (0.15 if tensor.dim() > 1 else 0.1) * torch.randn_like(tensor)
    _body(model).load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.save_pretrained(folder)
    _as_published(folder / "model.safetensors")
    processor, marker = make_processor(config)
    processor.save_pretrained(folder)
    return VisionModel(folder, text, model, processor, marker)
