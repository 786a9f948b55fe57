# For `serve deploy examples/serve.yaml`, or as a KubeRay RayService's `serveConfigV2`.
applications:
  - name: outsize
    import_path: outsize.fleet:app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      replicas: "1:2"
      threads: 1
