// GCC 12 gave std::condition_variable::wait a new symbol version, so that pthread_cancel can unwind
// through it. dshost cancels no thread, so its calls go to the version that GCC 11's runtime has
// too.

#define WAIT "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"

void gcc11_wait(void* condition, void* lock);
__asm__(".symver gcc11_wait, " WAIT "@GLIBCXX_3.4.11");

// The linker's --wrap sends every call to this name.
void wrapped_wait(void* condition, void* lock) __asm__("__wrap_" WAIT);
void wrapped_wait(void* condition, void* lock) { gcc11_wait(condition, lock); }
