FROM nvidia/cuda:@CUDA@.0-devel-ubuntu24.04

# Triton compiles its launchers against Python's headers.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      g++ libgomp1 libopenblas0-pthread ninja-build python3 python3-dev python3-pip \
      cuda-nsight-compute-@CUDA_PACKAGES@ cuda-nsight-systems-@CUDA_PACKAGES@ \
 && rm -rf /var/lib/apt/lists/*

# The releases are fixed, since a baseline's time sets the reward. PyTorch's decides those of Triton and torchvision.
RUN pip install --break-system-packages --no-cache-dir numpy torch==2.11.0 triton torchvision

COPY nearlight /opt/nearlight
COPY app /app

# Without a GPU the verifier must fail, and not judge on the CPU.
ENV PATH=/opt/nearlight/bin:$PATH NEARLIGHT_DEVICE=cuda
WORKDIR /app
