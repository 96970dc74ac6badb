# The image for launch/gke.py. Build it from a commit, so that its digest stands for known code:
#   git archive HEAD | docker build --platform linux/amd64 -f launch/Dockerfile -t IMAGE - && docker push IMAGE
FROM python:3.12-slim
ARG EXTRAS=tpu,documents
COPY . /ring-jax
RUN pip install --no-cache-dir "/ring-jax[$EXTRAS]"
ENTRYPOINT ["ring"]
