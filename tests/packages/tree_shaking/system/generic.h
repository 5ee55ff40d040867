// Knows nothing of torch, and lies on the compiler's own search path.
template <class T> auto can_be_pinned(int) -> decltype(&T::is_pinned, true) { return true; }
template <class T> bool can_be_pinned(long) { return false; }
