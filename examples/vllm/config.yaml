# For the server's --config. It scrapes vLLM and the gateway's endpoint picker in every member, once a second.
apiVersion: fleet-metrics/v1
scrape:
  pods:
    - {namespace: llm, selector: app=vllm, port: 8000}
    - {namespace: llm, selector: app=vllm-epp, port: 9090}
  metrics: ["vllm:num_requests_*", "vllm:kv_cache_usage_perc", "llm_d_epp_flow_control_queue_size"]
rules:
  - metric: "vllm:*"
    maxAge: 1s
  - metric: llm_d_epp_flow_control_queue_size
    maxAge: 1s
    # The picker has no such series until a request waits.
    absentIsZero: true
