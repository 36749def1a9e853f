/* Greedy decoding of a Llama model, with no library but gemm-kernels.
 *
 *   llama FOLDER NEW_TOKENS ID...
 *
 * FOLDER is what transformers' save_pretrained wrote, in one file. The IDs are the prompt, and the
 * new ones are printed. Nothing waits for the GPU from the first step to the last. */
#include "checkpoint.h"

enum { PAGE = 16 };

/* One workspace serves every call, since they run in order. It grows when a call asks. */
static void* get_workspace(void* unused, size_t size) {
  static void* memory = NULL;
  static size_t capacity = 0;
  (void)unused;
  if (size > capacity) {
    if (memory) release(memory);
    memory = allocate(capacity = size);
  }
  return memory;
}

static const gk_options options = {.struct_size = sizeof options, .get_workspace = get_workspace};

#define NEW(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})
#define RUN(name, ...) check(name(NEW(name##_args, __VA_ARGS__), &options, NULL, 0, stream))
#define OF(x) NEW(gk_value, .tensor = (x))
#define REAL(x) NEW(gk_value, .real = &(double){x})
#define INTEGER(x) NEW(gk_value, .integer = &(int64_t){x})

static void apply(gk_elementwise_op op, Tensor out, const gk_value* a, const gk_value* b) {
  RUN(gk_elementwise, .op = op, .out = out, .a = a, .b = b);
}

/* out = x @ weight.T, plus `residual` unless that is NULL. */
static void multiply(Tensor out, Tensor x, Tensor weight, Tensor residual) {
  RUN(gk_gemm, .a = NEW(gk_operand, .data = x), .b = NEW(gk_operand, .data = weight), .c = residual,
      .out = out);
}

/* 0, 1, 2 and so on. */
static Tensor counting(gk_dtype dtype, int64_t count) {
  const Tensor numbers = new_tensor(dtype, SHAPE(count), NULL);
  apply(GK_OP_CAST, numbers, INTEGER(1), NULL);
  RUN(gk_scan, .op = GK_REDUCE_SUM, .x = numbers, .out = numbers);
  apply(GK_OP_SUB, numbers, OF(numbers), INTEGER(1));
  return numbers;
}

typedef struct Layer {
  Tensor attention_norm, q, k, v, o, mlp_norm, gate, up, down, k_cache, v_cache;
} Layer;

typedef struct Model {
  int64_t words, hidden, inner, depth, heads, kv_heads, head_size;
  float eps;
  Tensor embedding, norm, head, cos, sin, page_table, length;
  Layer* layers;
} Model;

static int64_t size_in(const char* config, const char* key, int64_t otherwise) {
  const int64_t size = json_integer(json_member(config, key), otherwise);
  if (size < 1 || size > 1 << 24) fail_on(key, "is missing from config.json, or out of range");
  return size;
}

static Model read_config(const char* config) {
  const char* activation = json_member(config, "hidden_act");
  if (!json_is_string(json_member(config, "model_type"), "llama") ||
      (activation && !json_is_string(activation, "silu")) ||
      json_is_true(json_member(config, "attention_bias")) ||
      json_is_true(json_member(config, "mlp_bias"))) {
    fail("this example runs only Llama models with SiLU and without biases");
  }
  Model m = {.words = size_in(config, "vocab_size", 0),
             .hidden = size_in(config, "hidden_size", 0),
             .inner = size_in(config, "intermediate_size", 0),
             .depth = size_in(config, "num_hidden_layers", 0),
             .heads = size_in(config, "num_attention_heads", 0),
             .eps = (float)json_real(json_member(config, "rms_norm_eps"), 1e-6)};
  m.kv_heads = size_in(config, "num_key_value_heads", m.heads);
  m.head_size = size_in(config, "head_dim", m.hidden / m.heads);
  return m;
}

/* Pair i of a head turns by position * theta^(-2i / head size). */
static void make_angles(Model* m, const char* config, int64_t positions) {
  const char* rope = json_member(config, "rope_parameters");
  const char* type = json_member(rope, "rope_type");
  if (json_member(config, "rope_scaling") || (type && !json_is_string(type, "default"))) {
    fail("this example has no scaled RoPE");
  }
  const double theta = json_real(json_member(rope ? rope : config, "rope_theta"), 10000);
  const int64_t pairs = m->head_size / 2;
  const Tensor rates = counting(GK_FLOAT32, pairs);
  const Tensor times = view(counting(GK_FLOAT32, positions), 0, SHAPE(positions, 1));
  m->cos = new_tensor(GK_FLOAT32, SHAPE(positions, pairs), NULL);
  m->sin = new_tensor(GK_FLOAT32, SHAPE(positions, pairs), NULL);
  apply(GK_OP_DIV, rates, OF(rates), INTEGER(-pairs));
  apply(GK_OP_POW, rates, REAL(theta), OF(rates));
  apply(GK_OP_MUL, m->sin, OF(times), OF(rates));
  apply(GK_OP_COS, m->cos, OF(m->sin), NULL);
  apply(GK_OP_SIN, m->sin, OF(m->sin), NULL);
}

static Tensor read_part(const Checkpoint* from, int layer, const char* part, Shape shape) {
  char name[128];
  snprintf(name, sizeof name, "model.layers.%d.%s.weight", layer, part);
  return read_tensor(from, name, shape);
}

static Model load(const char* folder, int64_t positions) {
  const Checkpoint from = open_checkpoint(folder);
  Model m = read_config(from.config);
  const int64_t pages = (positions + PAGE - 1) / PAGE;
  const int64_t queries = m.heads * m.head_size, keys = m.kv_heads * m.head_size;
  make_angles(&m, from.config, positions);
  m.page_table = view(counting(GK_INT64, pages), 0, SHAPE(1, pages));
  m.length = counting(GK_INT64, 1);
  m.embedding = read_tensor(&from, "model.embed_tokens.weight", SHAPE(m.words, m.hidden));
  m.norm = read_tensor(&from, "model.norm.weight", SHAPE(m.hidden));
  m.head = json_is_true(json_member(from.config, "tie_word_embeddings"))
               ? m.embedding
               : read_tensor(&from, "lm_head.weight", SHAPE(m.words, m.hidden));
  m.layers = host_memory((size_t)m.depth * sizeof(Layer));
  for (int i = 0; i < m.depth; ++i) {
    const Shape cache = SHAPE(pages, PAGE, m.kv_heads, m.head_size);
    m.layers[i] = (Layer){
        .attention_norm = read_part(&from, i, "input_layernorm", SHAPE(m.hidden)),
        .q = read_part(&from, i, "self_attn.q_proj", SHAPE(queries, m.hidden)),
        .k = read_part(&from, i, "self_attn.k_proj", SHAPE(keys, m.hidden)),
        .v = read_part(&from, i, "self_attn.v_proj", SHAPE(keys, m.hidden)),
        .o = read_part(&from, i, "self_attn.o_proj", SHAPE(m.hidden, queries)),
        .mlp_norm = read_part(&from, i, "post_attention_layernorm", SHAPE(m.hidden)),
        .gate = read_part(&from, i, "mlp.gate_proj", SHAPE(m.inner, m.hidden)),
        .up = read_part(&from, i, "mlp.up_proj", SHAPE(m.inner, m.hidden)),
        .down = read_part(&from, i, "mlp.down_proj", SHAPE(m.hidden, m.inner)),
        .k_cache = new_tensor(m.embedding->dtype, cache, NULL),
        .v_cache = new_tensor(m.embedding->dtype, cache, NULL),
    };
  }
  free(from.file);
  return m;
}

/* Products see a row for each token, and attention sees the same memory as heads. */
typedef struct Heads {
  Tensor rows, heads;
} Heads;

typedef struct Activations {
  Tensor x, normed, last, gate, up, logits;
  Heads q, k, v, turned, attended;
} Activations;

static Heads new_heads(const Model* m, int64_t tokens, int64_t heads) {
  const Tensor rows = new_tensor(m->embedding->dtype, SHAPE(tokens, heads * m->head_size), NULL);
  return (Heads){rows, view(rows, 0, SHAPE(1, tokens, heads, m->head_size))};
}

static Activations new_activations(const Model* m, int64_t tokens) {
  const gk_dtype dtype = m->embedding->dtype;
  const Tensor normed = new_tensor(dtype, SHAPE(tokens, m->hidden), NULL);
  return (Activations){
      .x = new_tensor(dtype, SHAPE(tokens, m->hidden), NULL),
      .normed = normed,
      .last = view(normed, (tokens - 1) * m->hidden, SHAPE(1, m->hidden)),
      .gate = new_tensor(dtype, SHAPE(tokens, m->inner), NULL),
      .up = new_tensor(dtype, SHAPE(tokens, m->inner), NULL),
      .logits = new_tensor(dtype, SHAPE(1, m->words), NULL),
      .q = new_heads(m, tokens, m->heads),
      .k = new_heads(m, tokens, m->kv_heads),
      .v = new_heads(m, tokens, m->kv_heads),
      .turned = new_heads(m, tokens, m->heads),
      .attended = new_heads(m, tokens, m->heads),
  };
}

/* Adds the tokens `ids` to the caches, and writes the likeliest next one to `next`. */
static void step(const Model* m, const Activations* a, Tensor ids, Tensor next) {
  apply(GK_OP_ADD, m->length, OF(m->length), INTEGER(ids->sizes[0]));
  RUN(gk_index_select, .x = m->embedding, .index = ids, .out = a->x);
  for (const Layer* layer = m->layers; layer < m->layers + m->depth; ++layer) {
    RUN(gk_norm, .x = a->x, .weight = layer->attention_norm, .eps = &m->eps, .out = a->normed);
    multiply(a->q.rows, a->normed, layer->q, NULL);
    multiply(a->k.rows, a->normed, layer->k, NULL);
    multiply(a->v.rows, a->normed, layer->v, NULL);
    RUN(gk_rope_append, .q = a->q.heads, .k = a->k.heads, .v = a->v.heads, .cos = m->cos,
        .sin = m->sin, .k_cache = layer->k_cache, .v_cache = layer->v_cache,
        .page_table = m->page_table, .lengths = m->length, .out = a->turned.heads);
    RUN(gk_paged_attention, .q = a->turned.heads, .k_cache = layer->k_cache,
        .v_cache = layer->v_cache, .page_table = m->page_table, .lengths = m->length,
        .out = a->attended.heads);
    multiply(a->x, a->attended.rows, layer->o, a->x);

    RUN(gk_norm, .x = a->x, .weight = layer->mlp_norm, .eps = &m->eps, .out = a->normed);
    multiply(a->gate, a->normed, layer->gate, NULL);
    multiply(a->up, a->normed, layer->up, NULL);
    apply(GK_OP_SILU, a->gate, OF(a->gate), NULL);
    apply(GK_OP_MUL, a->gate, OF(a->gate), OF(a->up));
    multiply(a->x, a->gate, layer->down, a->x);
  }
  RUN(gk_norm, .x = a->x, .weight = m->norm, .eps = &m->eps, .out = a->normed);
  multiply(a->logits, a->last, m->head, NULL);
  RUN(gk_reduce, .op = GK_REDUCE_ARGMAX, .axes = 1 << 1, .x = a->logits, .out = next);
}

static int64_t number_below(const char* text, int64_t limit) {
  char* end;
  const long long number = strtoll(text, &end, 10);
  if (end == text || *end != '\0' || number < 0 || number >= limit) {
    fail_on(text, "is not a number, or is out of range");
  }
  return number;
}

int main(int argc, char** argv) {
  if (argc < 4) fail("usage: llama FOLDER NEW_TOKENS ID...");
  const int64_t prompt = argc - 3, total = prompt + number_below(argv[2], 1 << 20);
  start();
  const Model model = load(argv[1], total);
  int64_t* host_ids = host_memory((size_t)total * sizeof *host_ids);
  for (int i = 0; i < prompt; ++i) host_ids[i] = number_below(argv[3 + i], model.words);
  const Tensor ids = new_tensor(GK_INT64, SHAPE(total), host_ids);
  const Activations of_prompt = new_activations(&model, prompt),
                    of_one = new_activations(&model, 1);

  for (int64_t seen = 0, known = prompt; known < total; seen = known++) {
    step(&model, seen == 0 ? &of_prompt : &of_one, view(ids, seen, SHAPE(known - seen)),
         view(ids, known, SHAPE(1)));
  }
  copy(host_ids, ids->data, (size_t)total * sizeof *host_ids);
  for (int64_t i = prompt; i < total; ++i) printf("%lld\n", (long long)host_ids[i]);
  return EXIT_SUCCESS;
}
