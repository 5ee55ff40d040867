// `class` is a keyword in C++, so this compiles only as C.
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "plain"};
PyMODINIT_FUNC PyInit_plain(void) { int class = 0; return class ? NULL : PyModule_Create(&module); }
