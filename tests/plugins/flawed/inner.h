/* Lets plain C spoil a plugin that needs LibTorch: the one that the option "inner" names. */
#pragma once

#include <dlfcn.h>
#include <dshost/plugin.h>
#include <string.h>

static const dsh_plugin* inner;
static const char* flaw;

static inline int has(const char* name) { return strcmp(flaw, name) == 0; }

static inline const char* text_option(const dsh_host* host, const char* name) {
  dsh_option option = {.size = DSH_OPTION_SIZE, .text = ""};
  dsh_error* error = host->option(host, name, &option);
  if (error) host->free_error(error);
  return option.text;
}

static inline dsh_error* create_inner(const dsh_host* host, void** self) {
  flaw = text_option(host, "flaw");
  void* library = dlopen(text_option(host, "inner"), RTLD_NOW | RTLD_LOCAL);
  if (!library) return host->make_error(DSH_ERROR_USAGE, dlerror());
  inner = ((const dsh_plugin* (*)(void))dlsym(library, DSH_ENTRY_NAME))();
  return inner->create(host, self);
}
