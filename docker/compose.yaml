# Serves a target with an EAGLE-3 head on Gaudi. No Docker engine and no Gaudi has run this
# file. See docs/moving.md.
name: hpu-specdec

services:
  server:
    image: hpu-specdec
    pull_policy: build # No registry has this image.
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BASE_IMAGE] # It is passed on only if your shell has it.
    command:
      - ${MODEL:-meta-llama/Llama-3.1-8B-Instruct}
      - --max-model-len=${MAX_MODEL_LEN:-8192}
      - --tensor-parallel-size=${TENSOR_PARALLEL_SIZE:-1}
      - --speculative-config
      - '{"method": "eagle3", "model": "${HEAD:-yuhuili/EAGLE3-LLaMA3.1-Instruct-8B}", "num_speculative_tokens": 4}'
    environment:
      VLLM_TARGET_DEVICE: hpu
      VLLM_PLUGINS: hpu_specdec
      HABANA_VISIBLE_DEVICES: ${HABANA_VISIBLE_DEVICES:-all}
      HF_HOME: /cache/models
      VLLM_CACHE_ROOT: /cache/recipes
      # These are passed on if your shell has them.
      HF_TOKEN:
      http_proxy:
      https_proxy:
      no_proxy:
    volumes:
      - models:/cache/models
      - recipes:/cache/recipes
    ports:
      - ${LISTEN:-127.0.0.1:8000}:8000
    # Intel runs its own server with these three settings.
    runtime: habana
    ipc: host
    cap_add: [SYS_NICE]
    init: true
    stop_grace_period: 1m
    restart: on-failure:3 # A refused setting would fail for ever.
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          from http.client import HTTPConnection
          server = HTTPConnection("127.0.0.1", 8000)
          server.request("GET", "/health")
          raise SystemExit(server.getresponse().status != 200)
      interval: 30s
      timeout: 10s
      retries: 3
      # The first start downloads the weights and compiles every graph. Failures do not count
      # during this period, and the first success ends it.
      start_period: 2h

volumes:
  models:
  recipes:
