# Build from the root of the repository:
#   docker build -f examples/kubernetes/Dockerfile -t nano-accel-train .

# The full image has a C compiler, which only the wheel's build needs.
FROM python:3.11 AS build
COPY pyproject.toml setup.cfg setup.py README.md LICENSE /source/
COPY nano_accel /source/nano_accel
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim
COPY --from=build /wheels /wheels
# For a much smaller image, install PyTorch's CPU build first.
RUN pip install --no-cache-dir /wheels/*.whl numpy

WORKDIR /app
COPY examples/kubernetes/train.py .
ENV PYTHONUNBUFFERED=1
USER 1000
CMD ["python", "train.py"]
