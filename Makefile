# Every target does its own set-up, in .venv and .tools. PYTHON chooses the interpreter (3.11 or later).
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/python -m pytest
PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadgroup
NATIVE := server/freshrank/api/grpc/_native.abi3.so

.PHONY: demo test test-grpcio test-transport test-full lint tools browser image-tools docs

demo: .venv/.demo $(NATIVE)
	$(BIN)/freshrank demo $(ARGS)

# An editable install has no bytecode, and the tests start hundreds of processes that would each compile the source.
test: .venv/.test $(NATIVE)
	@$(BIN)/python -m compileall -q server session_group clients/python
	$(PYTEST) $(PARALLEL) $(ARGS)

# The tests of the wire again, on the transport that serves where the native one was not built. It leaves out the
# files whose results do not depend on that choice.
SAME_ON_BOTH := decoders deeprec_route frames grpc_transports json manual names native_split openapi proto
test-grpcio: .venv/.test
	FRESHRANK_GRPC_TRANSPORT=grpcio $(PYTEST) $(PARALLEL) tests/api $(SAME_ON_BOTH:%=--ignore tests/api/test_%.py) $(ARGS)

# The Rust crate's own checks. It needs cargo.
test-transport:
	cd transport && cargo fmt --check
	cd transport && PYO3_NO_PYTHON=1 cargo clippy --quiet --all-targets --all-features -- --deny warnings
	cd transport && cargo test --quiet

# Adds the cluster, image, browser, PyTorch, large and wall-clock scenarios, one at a time. It downloads several GB the first time.
test-full: .venv/.full tools browser image-tools test
	$(PYTEST) -m full $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy benchmarks deploy/image/*.py docs/generate.py
	$(BIN)/lint-imports

# The S3 server, Valkey, Kafka, grpcurl and the Kubernetes programs that some tests need; without them, those skip. It needs micromamba.
tools: .tools/bin/weed .tools/bin/valkey-server .tools/kafka .tools/bin/grpcurl .tools/deploy

# The browser tests use the Chromium on PATH. Without one, root gets Debian's and anyone else Playwright's own.
browser: .venv/.full
	@command -v chromium || command -v chromium-browser \
		|| { [ "$$(id -u)" = 0 ] && [ -e /etc/debian_version ] && apt-get update -qq \
			&& apt-get install -qq --yes --no-install-recommends chromium && chromium --version; } \
		|| $(BIN)/playwright install chromium

# The image test needs root and these two programs, and skips without them.
image-tools:
	@[ "$$(id -u)" != 0 ] || [ ! -e /etc/debian_version ] || { command -v buildah && command -v debootstrap; } \
		|| { apt-get update -qq && apt-get install -qq --yes --no-install-recommends buildah debootstrap; }

.tools/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/s3 --channel conda-forge seaweedfs
	mkdir -p .tools/bin && ln -sf ../s3/bin/weed $@

.tools/bin/valkey-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/valkey --channel conda-forge valkey-server
	mkdir -p .tools/bin && ln -sf ../valkey/bin/valkey-server $@

.tools/kafka: benchmarks/kafka.pom.xml
	@if command -v java >/dev/null && command -v mvn >/dev/null; then \
		rm -rf $@ $@.new && MAVEN_OPTS="-XX:TieredStopAtLevel=1 $$MAVEN_OPTS" mvn --batch-mode --quiet --file $< \
			dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/$@.new && mv $@.new $@; \
	else echo "Kafka is not installed, since it needs java (17 or later) and mvn; its tests will skip"; fi

.tools/bin/grpcurl:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/grpcurl --channel conda-forge grpcurl
	mkdir -p .tools/bin && ln -sf ../grpcurl/bin/grpcurl $@

.tools/deploy:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge kubernetes-helm=4.2.0 \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 prometheus=2.34.0 docker-compose=5.5.1

# Without cargo this says so and succeeds, and grpcio serves.
$(NATIVE): transport/Cargo.toml $(wildcard transport/src/*.rs) | $(BIN)/python
	@$(BIN)/python transport/hatch_build.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Freshrank needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[demo]' && touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[test,lint]' && touch $@

.venv/.full: .venv/.test
	$(INSTALL) --editable '.[demo,test-full]' && touch $@

docs: .venv/.test
	$(BIN)/python docs/generate.py
