# The judge on a running cluster: `serve deploy actors/judge.yaml`. See docs/serving.md.
# A deploy replaces all applications, so to run both, list both in one file, with different route prefixes.
proxy_location: HeadOnly
# On any other host, it answers other machines only if VOCAB_RAY_API_KEY was set when Ray started.
http_options: {host: 127.0.0.1, port: 8000}
logging_config: {log_level: WARNING, enable_access_log: false}

applications:
  - name: judge
    route_prefix: /
    import_path: vocab_ray.pipeline.serve:application
    args:  # the options of `vocab-ray serve`
      role: judge
      model: google/medgemma-27b-text-it
      context: 8192
      replicas: 1
      max_replicas: 2
      gpus_per_replica: 1
