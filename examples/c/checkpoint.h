/* Tensors that last until the program ends, and a folder with config.json and model.safetensors. */
#ifndef EXAMPLE_CHECKPOINT_H
#define EXAMPLE_CHECKPOINT_H

#include "device.h"
#include "json.h"

typedef const gk_tensor* Tensor;

typedef struct Shape {
  int rank;
  int64_t sizes[4];
} Shape;

#define SHAPE(...) ((Shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

static void* host_memory(size_t bytes) {
  void* memory = calloc(bytes + 1, 1); /* the last byte ends a text */
  if (memory == NULL) fail("out of memory");
  return memory;
}

static size_t element_bytes(gk_dtype dtype) {
  return dtype == GK_INT64 ? 8 : dtype == GK_FLOAT32 ? 4 : 2;
}

static size_t bytes_of(gk_dtype dtype, Shape shape) {
  size_t bytes = element_bytes(dtype);
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (shape.sizes[axis] < 1 || (uint64_t)shape.sizes[axis] > (1ull << 48) / bytes) {
      fail("a tensor would be empty or too large; check config.json");
    }
    bytes *= (size_t)shape.sizes[axis];
  }
  return bytes;
}

static Tensor tensor_at(void* data, gk_dtype dtype, Shape shape) {
  struct {
    gk_tensor tensor;
    Shape shape;
  }* made = host_memory(sizeof *made);
  made->shape = shape;
  made->tensor =
      (gk_tensor){sizeof(gk_tensor), data, dtype, device, 0, shape.rank, made->shape.sizes, NULL};
  return &made->tensor;
}

/* `values` are on the host, or NULL. */
static Tensor new_tensor(gk_dtype dtype, Shape shape, const void* values) {
  const size_t bytes = bytes_of(dtype, shape);
  const Tensor tensor = tensor_at(allocate(bytes), dtype, shape);
  if (values) copy(tensor->data, values, bytes);
  return tensor;
}

/* The memory of `tensor` from its element `first` on, with another shape. */
static Tensor view(Tensor tensor, int64_t first, Shape shape) {
  return tensor_at((char*)tensor->data + (size_t)first * element_bytes(tensor->dtype),
                   tensor->dtype, shape);
}

static void fail_on(const char* name, const char* fault) {
  fprintf(stderr, "error: %s %s\n", name, fault);
  exit(EXIT_FAILURE);
}

static char* read_file(const char* folder, const char* name, size_t* size) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "rb");
  if (file == NULL || fseek(file, 0, SEEK_END) != 0 || ftell(file) < 0)
    fail_on(path, "cannot be opened");
  *size = (size_t)ftell(file);
  char* content = host_memory(*size);
  rewind(file);
  if (fread(content, 1, *size, file) != *size) fail_on(path, "cannot be read");
  fclose(file);
  return content;
}

typedef struct Checkpoint {
  const char *config, *header; /* JSON */
  char* file;
  const char* data;
  size_t data_bytes;
} Checkpoint;

/* A safetensors file is the header's length in 8 bytes, the header, and the tensors' data. */
static Checkpoint open_checkpoint(const char* folder) {
  size_t size;
  uint64_t length = 0;
  const char* config = json_skip_space(read_file(folder, "config.json", &size));
  char* file = read_file(folder, "model.safetensors", &size);
  if (size >= 8) memcpy(&length, file, 8);
  if (size < 8 || length > size - 8) fail_on("model.safetensors", "is cut short");
  const char* header = memcpy(host_memory(length), file + 8, length);
  return (Checkpoint){config, header, file, file + 8 + length, size - 8 - length};
}

static Tensor read_tensor(const Checkpoint* from, const char* name, Shape shape) {
  const char* entry = json_member(from->header, name);
  if (entry == NULL) fail_on(name, "is not in model.safetensors");
  const char* type = json_member(entry, "dtype");
  const gk_dtype dtype = json_is_string(type, "F32")    ? GK_FLOAT32
                         : json_is_string(type, "F16")  ? GK_FLOAT16
                         : json_is_string(type, "BF16") ? GK_BFLOAT16
                                                        : 0;
  if (dtype == 0) fail_on(name, "is not F32, F16 or BF16");
  const char* size = json_first(json_member(entry, "shape"));
  int fits = 1;
  for (int axis = 0; axis < shape.rank; ++axis, size = json_next(size)) {
    fits &= json_integer(size, -1) == shape.sizes[axis];
  }
  if (!fits || size != NULL) fail_on(name, "does not have the shape that config.json implies");
  const size_t begin = (size_t)json_integer(json_first(json_member(entry, "data_offsets")), -1);
  if (begin > from->data_bytes || bytes_of(dtype, shape) > from->data_bytes - begin) {
    fail_on(name, "lies past the end of model.safetensors");
  }
  return new_tensor(dtype, shape, from->data + begin);
}

#endif /* EXAMPLE_CHECKPOINT_H */
