// A shared library with none of CANN's functions, for the loaders' tests.
extern "C" int unrelated() { return 0; }
