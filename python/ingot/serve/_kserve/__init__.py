"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients use."""
