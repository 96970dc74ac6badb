from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="ring-jax",
    version="0.1.0",
    description="RING (Retrieval-Internalized Generation) in JAX and Flax",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    # gin/ is shipped inside the package: at the top level it would shadow gin-config.
    packages=[*find_packages(include=["ring_jax*", "pallas_kernels*"]), "ring_jax.gin"],
    package_dir={"ring_jax.gin": "gin"},
    package_data={
        "pallas_kernels": ["py.typed"],
        "ring_jax": [
            "py.typed",
            "bundled/*.jsonl",
            "bundled/*.md",
            "bundled/primer/*",
            "comparison/*.html",
            "server/page/*",
        ],
        "ring_jax.gin": ["*/*.gin"],
    },
    entry_points={"console_scripts": ["ring = ring_jax.cli.main:main"]},
    install_requires=[
        "absl-py",
        "array-record",
        "cattrs>=24.1",
        "etils[epath]",
        "filelock",
        "flax>=0.12",
        "gcsfs",
        "gin-config>=0.5",
        "grain>=0.2.12",
        "huggingface_hub",
        "icu4py>=1.2",
        "jax>=0.10.2,<0.12.2",  # Flax 0.12.12 cannot be imported beside 0.12.2.
        "jaxtyping",
        "jinja2",
        "lxml>=6",
        "markdown-it-py>=3",
        "mdit-py-plugins>=0.4",
        "numpy",
        "openai>=2",
        "optax",
        "orbax-checkpoint",
        "pyarrow",
        "pystemmer>=3.1,<3.2",  # A stored finder holds its stems, and each Snowball release changes a few.
        "pyyaml",
        "rich",
        "safetensors",
        "scipy",
        "sentencex",
        "tensorboard",
        "tokenizers<1",  # 1.0 has another API, and transformers does not allow it yet.
        "webencodings",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda]"],
        "seqio": ["importlib-resources", "seqio", "tensorflow-datasets"],  # TFDS uses the first, and does not say so.
        "documents": ["docutils>=0.21", "mammoth>=1.11", "nbformat", "openpyxl", "pypdfium2>=5", "python-pptx>=1"],
        "compare": ["bm25s", "faiss-cpu", "matplotlib"],
        "serve": ["prometheus-client", "pydantic>=2", "starlette>=0.40", "uvicorn>=0.30"],
        "mcp": ["mcp>=2.4"],
        "test": [
            "build",
            "hypothesis",
            "import-linter",
            "mypy",
            "httpx",
            "pytest",
            "pytest-xdist>=3.8",
            "ring-jax[compare,documents,mcp,serve]",
            "ruff",
            "torch==2.13.0",  # The peer in docs/speed.md.
            "transformers[serving]",
        ],
        "test-slow": [
            "gcp-storage-emulator",
            "ipykernel",
            "langchain-openai",
            "llama-index-llms-openai-like",
            "nbclient",
            "playwright",
            "ring-jax[seqio,test]",
            "sentencepiece<0.2.2",  # Newer ones need a protobuf that XManager does not allow.
            "xmanager",
        ],
    },
)
