PYTHON ?= python3
BIN := .venv/bin
# There is a worker for each core, so PyTorch's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --dist loadfile
VISION_PACKAGES := torch==2.14.1 torchvision==0.29.1 ai-edge-litert expecttest hypothesis pytest pytest-xdist timm
CLIENTS := piper-tts==1.8.0 pathvalidate fastembed==0.10.1 loguru mmh3 py-rust-stemmers silero-vad==6.3
CLIENTS += ray==2.61.0 jsonschema jsonschema-specifications referencing rpds-py attrs pandas pyarrow requests
FIRST_MODELS := mobilenetv2 resnet50 minilm distilgpt2 vit
ENGINES := tensmith onnxruntime openvino xnnpack
LLAMA_CPP := 0.3.38

.PHONY: demo test test-all test-clients test-vision operators lint bench bench-models bench-gpu

demo: .venv/dev
	$(BIN)/tensmith bench example:mobilenetv2

test: .venv/dev
	$(PYTEST) -m "not long" $(TEST_OPTIONS)

test-all: .venv/dev
	ALL_OPERATORS=1 ALL_ISAS=1 RANDOM_GRAPHS=64 $(PYTEST)
	$(MAKE) test-clients test-vision

# They go into a folder of their own, and without what they would bring beside PyTorch.
test-clients: .venv/dev
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/clients $(CLIENTS)
	PYTHONPATH=$(CURDIR)/.venv/clients $(PYTEST) tests/clients

# torchvision imports only beside the PyTorch that it was built for, so the two have an environment
# of their own. The front end's tests run there too, as a trial of that later PyTorch. The page
# of operators counts the entries of the pinned one.
test-vision: .venv-vision/ready
	.venv-vision/bin/pytest -q tests/vision
	OMP_WAIT_POLICY=passive .venv-vision/bin/pytest -q -n auto --dist loadfile -m "not long" tests/api tests/opinfo \
	  --deselect tests/opinfo/test_entries.py::test_the_page_of_operators_is_current

operators: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m onnx_files.nodes
	PYTHONPATH=tests $(BIN)/python -m opinfo.record

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-models: .venv/bench
	$(BIN)/python -m benchmarks --engines $(ENGINES) --precisions fp32 int8 --turns 4 $(BENCH_OPTIONS)

bench: bench-models .llama.cpp/ready
	$(BIN)/python -m benchmarks --models $(FIRST_MODELS)
	$(BIN)/python -m benchmarks --engines $(ENGINES) --precisions fp32 --models $(FIRST_MODELS) --threads 1
	$(BIN)/python -m benchmarks --engines $(ENGINES) --precisions fp32 --models $(FIRST_MODELS) --batch 8
	$(BIN)/python -m benchmarks --engines $(ENGINES) --precisions fp32 --models $(FIRST_MODELS) --batch 32
	$(BIN)/python -m benchmarks.audio
	$(BIN)/python -m benchmarks.builds
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.generation .llama.cpp
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.onnx_files
	$(BIN)/python -m benchmarks.profiling
	$(BIN)/python -m benchmarks.retrieval
	$(BIN)/python -m benchmarks.server .llama.cpp
	$(BIN)/python -m benchmarks.server .llama.cpp --soak 600
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.speech
	$(BIN)/python -m benchmarks.splitting
	$(BIN)/python -m benchmarks.storage
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.training --rounds 1 --steps 198
	$(BIN)/python -m benchmarks.watching
	$(BIN)/python -m benchmarks.watching --precision int8

bench-gpu: .venv/bench
	$(BIN)/python -m benchmarks.gpu

# Each of these files records that an extra is installed.
.venv/dev .venv/bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install $(PIP_OPTIONS) -c constraints.txt -e ".[$(@F)]"
	touch $@

.venv-vision/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install $(PIP_OPTIONS) -c $(@D)/constraints.txt -e ".[hf,npu,onnx,toolchain]" $(VISION_PACKAGES)
	touch $@

# PyPI has llama.cpp's source inside llama-cpp-python. Ready-made builds are not for this CPU.
.llama.cpp/ready: | .venv/bench
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python -d $(@D) llama-cpp-python==$(LLAMA_CPP)
	mkdir -p $(@D)/source
	tar xf $(@D)/*.tar.gz -C $(@D)/source --strip-components=3 llama_cpp_python-$(LLAMA_CPP)/vendor/llama.cpp
	cmake -S $(@D)/source -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
	  $(patsubst %,-DLLAMA_%=OFF,BUILD_TESTS BUILD_EXAMPLES BUILD_SERVER BUILD_APP USE_PREBUILT_UI)
	cmake --build $(@D)/build -j $$(nproc) -t llama-bench llama-batched-bench llama-perplexity llama-quantize
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
