# Prometheus rules for a server's /metrics. docs/monitoring.md says what to do about each alert.
groups:
  - name: hpu-specdec
    rules:
      - alert: DraftsAreRejected
        expr: hpu_specdec:low_acceptance == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Replica {{ $labels.engine }} of {{ $labels.instance }} accepts almost no drafts.
          description: The head may be for another model or language. The server's log names the likely cause.

      - alert: SpeculationIsSlower
        # The second condition leaves out a replica that has been almost idle.
        expr: |
          rate(hpu_specdec:plain_seconds_total[10m])
            / sum without (phase) (rate(hpu_specdec:seconds_total[10m])) < 0.9
          and sum without (phase) (rate(hpu_specdec:seconds_total[10m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Replica {{ $labels.engine }} of {{ $labels.instance }} runs at {{ $value | printf "%.2f" }}x plain decoding.
          description: Do not set adaptive to false, or lower num_speculative_tokens.

      - alert: CompilingWhileServing
        expr: increase(hpu_specdec:compilations_after_warmup_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Replica {{ $labels.engine }} of {{ $labels.instance }} has compiled since it was ready.
          description: Each compilation stalls a step. Unless VLLM_SKIP_WARMUP is set, please report this.
