// Runs a script of memory operations, given as arguments or else line by line on standard input.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "script.h"

enum { LINE_BYTES = 4096 };

static const struct operation *const groups[] = {
    control_operations, host_operations,    library_operations, context_operations,
    memory_operations,  virtual_operations, pool_operations, NULL,
};

void say(const char *format, ...) {
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    strcat(line, "\n");
    if (write(STDOUT_FILENO, line, strlen(line)) < 0) die("cannot write: %m");
}

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("workload: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(1);
}

bool read_line(char *line, int capacity) {
    int length = 0;
    for (char next; read(STDIN_FILENO, &next, 1) == 1;) {
        if (length == capacity - 1) die("line too long");
        line[length++] = next;
        if (next == '\n') break;
    }
    line[length] = '\0';
    return length > 0;
}

void run_one(struct script *script) {
    const char *name = take_word(script);
    for (int group = 0; groups[group]; group++)
        for (const struct operation *operation = groups[group]; operation->name; operation++)
            if (strcmp(operation->name, name) == 0) {
                operation->run(script);
                return;
            }
    die("unknown operation '%s'; --help lists them", name);
}

void run_all(struct script script) {
    while (script.next < script.end) run_one(&script);
}

// The words are never freed: threads may still be running them.
static void run_texts(char **texts, int count) {
    size_t most_words = 0;
    for (int at = 0; at < count; at++) most_words += strlen(texts[at]) / 2 + 1;
    char **words = calloc(most_words, sizeof *words), **end = words;
    for (int at = 0; at < count; at++) {
        char *rest = strdup(texts[at]);
        for (char *word; (word = strsep(&rest, " \t\n"));)
            if (*word) *end++ = word;
    }
    run_all((struct script){words, end});
}

static void print_help(void) {
    say("usage: workload [OPERATION...]\n"
        "Sizes take K, M or G. With no operation, each line of standard input is a script.");
    for (int group = 0; groups[group]; group++) {
        say(" ");
        for (const struct operation *operation = groups[group]; operation->name; operation++)
            say("  %s %s", operation->name, operation->usage);
    }
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "--help") == 0)
        print_help();
    else if (count > 1)
        run_texts(arguments + 1, count - 1);
    else
        for (char line[LINE_BYTES]; read_line(line, sizeof line);) run_texts(&(char *){line}, 1);
    return 0;
}
