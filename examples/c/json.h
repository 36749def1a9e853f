/* Just enough JSON to look values up. A value is a pointer to its first character, or NULL. */
#ifndef EXAMPLE_JSON_H
#define EXAMPLE_JSON_H

#include <stdlib.h>
#include <string.h>

static const char* json_skip_space(const char* at) { return at + strspn(at, " \t\r\n"); }

/* The comma or bracket after this value, or the end of the text. */
static const char* json_after(const char* at) {
  for (int depth = 0, quoted = 0; *at != '\0'; ++at) {
    if (*at == '"') quoted = !quoted;
    if (quoted) {
      if (*at == '\\' && at[1] != '\0') ++at;
    } else if (depth == 0 && strchr(",]}", *at)) {
      break;
    } else {
      depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
    }
  }
  return at;
}

/* Of an array or an object: its first entry, and the one after `entry`. */
static const char* json_first(const char* value) {
  if (value == NULL || (*value != '[' && *value != '{')) return NULL;
  value = json_skip_space(value + 1);
  return *value == ']' || *value == '}' ? NULL : value;
}

static const char* json_next(const char* entry) {
  entry = entry ? json_after(entry) : "";
  return *entry == ',' ? json_skip_space(entry + 1) : NULL;
}

static int json_is_string(const char* value, const char* text) {
  const size_t length = strlen(text);
  return value && *value == '"' && strncmp(value + 1, text, length) == 0 &&
         value[1 + length] == '"';
}

/* A member that is null counts as missing. */
static const char* json_member(const char* object, const char* key) {
  for (const char* entry = json_first(object); entry; entry = json_next(entry)) {
    if (!json_is_string(entry, key)) continue;
    const char* colon = json_skip_space(entry + strlen(key) + 2);
    const char* value = *colon == ':' ? json_skip_space(colon + 1) : "null";
    return *value == 'n' ? NULL : value;
  }
  return NULL;
}

static int json_is_true(const char* value) { return value && *value == 't'; }

static double json_real(const char* value, double otherwise) {
  return value ? strtod(value, NULL) : otherwise;
}

static long long json_integer(const char* value, long long otherwise) {
  return value ? strtoll(value, NULL, 10) : otherwise;
}

#endif /* EXAMPLE_JSON_H */
