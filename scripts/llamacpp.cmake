# llama-cpp-python forces llama.cpp's `common` library on but never loads it; this halves the build.
set(LLAMA_BUILD_COMMON OFF)
