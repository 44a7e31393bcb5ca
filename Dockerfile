# The image of a Docker or Kubernetes work pool, or of a Ray node. It has never been built.
FROM python:3.11-slim
WORKDIR /opt/funnel-router
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt '.[quantization,ray,s3,serve]'
# vLLM pins its own transformers, so it gets an environment of its own. It compiles kernels when it starts.
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -r /var/lib/apt/lists \
    && python -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir vllm==0.33.0 \
    && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm
