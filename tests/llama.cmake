# Read by llama.cpp's build. Its Python package insists on this library, never loads it, and takes minutes over it.
set(LLAMA_BUILD_COMMON OFF)
