# Build from the root of the repository:
#   docker build -f examples/kubernetes/Dockerfile -t nano-accel-train .
FROM python:3.11-slim

# For a much smaller image, install PyTorch's CPU build first.
COPY pyproject.toml setup.cfg README.md LICENSE /source/
COPY nano_accel /source/nano_accel
RUN pip install --no-cache-dir /source numpy

WORKDIR /app
COPY examples/kubernetes/train.py .
ENV PYTHONUNBUFFERED=1
USER 1000
CMD ["python", "train.py"]
