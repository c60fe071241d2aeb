"""SmolVLM with its real weights, through `vllm serve` and the `openai` client."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from hpu_specdec.tools.server import launch
from tests.soak import Client
from tests.support.checkpoints.vision import as_url, chat_about, data_url
from tests.support.devices import FORKING, wide

pytestmark = [wide, pytest.mark.order(3)]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By default an image is 17 tiles, each of which takes one core a second.
SIZE = {"size": {"longest_edge": 512}}


def drawing(shape, colour, size):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)([n * share for share in (0.2, 0.8) for n in size], colour)
    return image


def ask(client, question, *urls, **options):
    options = {
        "temperature": 0,
        "max_tokens": 24,
        "extra_body": {"return_token_ids": True},
    } | options
    return client.chat.completions.create(
        model=SMOLVLM, messages=chat_about(question, *urls), **options
    )


@pytest.fixture(scope="module")
def server():
    lookup = {"method": "ngram_gpu", "num_speculative_tokens": 3}
    arguments = ["--max-model-len", "256", "--max-num-seqs", "2", "--num-gpu-blocks-override", "20"]
    arguments += ["--speculative-config", json.dumps(lookup)]
    arguments += ["--mm-processor-kwargs", json.dumps(SIZE)]
    with launch(SMOLVLM, arguments, **FORKING) as server:
        server.wait_until(server.healthy)
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connection:
        yield connection


def test_answers_about_drawings_equal_transformers(server, client):
    circle, box = drawing("ellipse", "red", (300, 300)), drawing("rectangle", "blue", (400, 200))
    questions = {
        "Is this a red circle on a white background? Say what the image shows.": [circle],
        "What colour is the shape in the second image?": [circle, box],
    }
    choices = [ask(client, text, *map(as_url, own)).choices[0] for text, own in questions.items()]
    assert "red" in choices[0].message.content and "blue" in choices[1].message.content.lower()

    processor = AutoProcessor.from_pretrained(SMOLVLM, **SIZE)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for (text, images), choice in zip(questions.items(), choices, strict=True):
        content = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=prompt, images=images, return_tensors="pt")
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=24)
        assert choice.token_ids == expected[0, inputs["input_ids"].shape[1] :].tolist()
    metrics = Client(server).metrics()
    assert metrics["vllm:spec_decode_num_accepted_tokens_total"] > 0
    assert metrics["hpu_specdec:captures_after_warmup_total"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_or_oversized_image_gets_400_and_harms_nobody(client, stream):
    good = as_url(drawing("ellipse", "green", (200, 200)))
    whole = base64.b64decode(good.partition(",")[2])
    wrong = [
        [data_url(b"no image")],
        [data_url(whole[: len(whole) // 2])],
        ["data:image/png;base64,@@@"],
        [as_url(Image.new("1", (20_000, 20_000)))],  # It is a few kilobytes, and 400 megapixels.
        [good] * 4,  # These are more tokens than the context.
    ]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(ask, client, "What colour is the circle?", good)
        for urls in wrong:
            with pytest.raises(openai.BadRequestError):
                ask(client, "What is this?", *urls, stream=stream)
    assert "green" in beside.result().choices[0].message.content.lower()
