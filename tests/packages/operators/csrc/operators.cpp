// A library of operators, with no Python module. It declares what it uses of torch's stable ABI
// itself, so that it compiles at once, and without MSVC's standard library.
extern "C" int aoti_torch_library_init_def(const char*, const char*, unsigned, void**);
extern "C" int aoti_torch_library_def(void*, const char*);

static int define_operator() {
  void* library = nullptr;
  aoti_torch_library_init_def("demo", __FILE__, __LINE__, &library);
  return aoti_torch_library_def(library, "twice(Tensor x) -> Tensor");
}
static const int status = define_operator();
