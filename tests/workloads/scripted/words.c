// Reads an operation's arguments from the script.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "script.h"

enum { MAX_VALUES = 256 };

char *take_word(struct script *script) {
    if (script->next == script->end) die("the script ends in the middle of an operation");
    return *script->next++;
}

uint64_t take_number(struct script *script) {
    char *word = take_word(script), *unit;
    uint64_t number = strtoull(word, &unit, 10);
    int shift = !*unit ? 0 : *unit == 'K' ? 10 : *unit == 'M' ? 20 : *unit == 'G' ? 30 : -1;
    if (unit == word || shift < 0 || strlen(unit) > 1) die("'%s' is not a number", word);
    return number << shift;
}

struct script take_block(struct script *script) {
    if (strcmp(take_word(script), "{") != 0) die("expected '{'");
    char **first = script->next;
    for (int depth = 1; depth > 0;) {
        const char *word = take_word(script);
        depth += (strcmp(word, "{") == 0) - (strcmp(word, "}") == 0);
    }
    return (struct script){first, script->next - 1};
}

// A name's first use creates it.
struct value *take_value(struct script *script) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct value values[MAX_VALUES];
    const char *name = take_word(script);
    if (strlen(name) >= sizeof values->name) die("the name '%s' is too long", name);
    pthread_mutex_lock(&lock);
    struct value *value = values;
    while (value->name[0] && strcmp(value->name, name) != 0)
        if (++value == values + MAX_VALUES) die("too many names");
    if (!value->name[0]) strcpy(value->name, name);
    pthread_mutex_unlock(&lock);
    return value;
}
