"""OpenVINO GenAI as a peer. `peers.py` runs this in an environment of its own:

    python -m venv ov && ov/bin/pip install openvino-genai 'optimum-intel[openvino]'
    ov/bin/optimum-cli export openvino --model MODEL --weight-format fp16 exported
    python benchmarks/peers.py PROMPTS --openvino ov/bin/python exported

Each line that it reads has a prompt and a limit. Each that it writes has an answer and its times.
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai

if __name__ == "__main__":
    model, drafts = sys.argv[1], int(sys.argv[2])
    lookup = {"prompt_lookup": True} if drafts else {}
    pipeline = openvino_genai.LLMPipeline(model, "CPU", **lookup)
    for line in sys.stdin:
        prompt, max_tokens = json.loads(line)
        config = pipeline.get_generation_config()
        config.max_new_tokens, config.do_sample = max_tokens, False
        if drafts:
            config.num_assistant_tokens, config.max_ngram_size = drafts, 3
        result = pipeline.generate(openvino.Tensor(np.array([prompt])), config)
        first = result.perf_metrics.get_ttft().mean / 1000
        whole = result.perf_metrics.get_generate_duration().mean / 1000
        print(json.dumps([result.tokens[0], first, whole - first]), flush=True)
