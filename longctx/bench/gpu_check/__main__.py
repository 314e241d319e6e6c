import sys

try:
    from longctx.bench.gpu_check.run import main
except ModuleNotFoundError as error:
    sys.exit(f"gpu-check needs a GPU and {error.name}, which {sys.executable} lacks. Run `make install` first.")

sys.exit(main(" ".join(sys.argv[1:])))
