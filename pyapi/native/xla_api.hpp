// The part of XLA's foreign function interface that we use, so that building needs no JAX. XLA only ever adds
// members at the end of a struct. Each begins with its own size and a list of extensions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anygemm::xla {

struct Error;
struct Context;

struct Extension {
  static constexpr int kMetadata = 1;

  size_t size;
  int type;
  Extension* next;
};

struct Version {
  size_t size;
  Extension* extensions;
  int major, minor;
};

// XLA asks for it when a handler is registered.
struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};
struct MetadataExtension {
  Extension header;
  Metadata* metadata;
};

// The arguments of XLA's functions. The size that they state leaves out the padding at their end.
struct NewError {
  static constexpr int kUnknown = 2;

  size_t size;
  Extension* extensions;
  const char* message;
  int code;
};
template <class Value>
struct Query {
  size_t size = offsetof(Query, value) + sizeof value;
  Extension* extensions = nullptr;
  Context* context;
  Value value{};

  explicit Query(Context* asked) : context(asked) {}
};
struct Allocation {
  size_t size;
  Extension* extensions;
  Context* context;
  size_t bytes, alignment;
  void* data;
};
struct Release {
  size_t size;
  Extension* extensions;
  Context* context;
  size_t bytes;
  void* data;
};

struct Api {
  size_t size;
  Extension* extensions;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  void *error_message, *destroy_error, *register_handler;
  Error* (*stream)(Query<void*>*);
  void *register_type, *user_data, *set_state, *get_state;
  Error* (*allocate)(Allocation*);
  Error* (*release)(Release*);
  void *schedule, *thread_count, *new_future, *complete_future, *fail_future, *run_id;
  Error* (*device_ordinal)(Query<int32_t>*);
};

struct Buffer {
  size_t size;
  Extension* extensions;
  int type;
  void* data;
};

struct Buffers {
  size_t size;
  Extension* extensions;
  int64_t count;
  int* kinds;
  Buffer** each;
};

struct Text {
  const char* data;
  size_t length;
};

struct Attributes {
  size_t size;
  Extension* extensions;
  int64_t count;
  int* kinds;
  Text** names;
  void** values;
};

struct CallFrame {
  size_t size;
  Extension* extensions;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace anygemm::xla
