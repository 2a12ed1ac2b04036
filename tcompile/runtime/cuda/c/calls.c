// Makes a run of calls to the CUDA driver and to cuBLASLt, whose arguments were packed ahead.
// calls.py writes the structures, and has the same loop for machines with no C compiler.
//
// Every argument of those functions is an integer or a pointer. On x86-64 and AArch64 Linux each
// such argument takes one whole register or stack slot, so all are passed as 64-bit words.
#include <stdint.h>

typedef uint64_t word;
typedef struct { word *target, slot, offset; } Patch;
typedef struct { word function, count, patch_count, arguments[]; } Call;  // patches follow
typedef struct {
    int (*push_context)(word);
    int (*pop_context)(word *);
    word context;
    Call *calls[];
} Table;
typedef struct { Table *table; word begin, end; } Request;

#define FOUR word, word, word, word
#define FROM(n) a[n], a[n + 1], a[n + 2], a[n + 3]

static int make(const Call *call) {
    const word *a = call->arguments;
    switch (call->count) {
    case 4:
        return ((int (*)(FOUR))call->function)(FROM(0));
    case 11:
        return ((int (*)(FOUR, FOUR, word, word, word))call->function)(
            FROM(0), FROM(4), a[8], a[9], a[10]);
    default:
        return ((int (*)(FOUR, FOUR, FOUR, FOUR))call->function)(
            FROM(0), FROM(4), FROM(8), FROM(12));
    }
}

// 0, or the first status that is not: it is in the low half, and its call's number in the high.
// A failure to make the context current is minus its status.
int64_t KERNEL(const Request *request, const word *slots) {
    const Table *table = request->table;
    int64_t outcome = -(int64_t)table->push_context(table->context);
    if (outcome) return outcome;
    for (word number = request->begin; number < request->end && !outcome; number++) {
        const Call *call = table->calls[number];
        const Patch *patches = (const Patch *)(call->arguments + call->count);
        for (word n = 0; n < call->patch_count; n++)
            *patches[n].target = slots[patches[n].slot] + patches[n].offset;
        uint32_t status = make(call);
        if (status) outcome = number << 32 | status;
    }
    word popped;
    table->pop_context(&popped);
    return outcome;
}
