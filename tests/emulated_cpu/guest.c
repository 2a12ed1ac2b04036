/* Runs launches inside an emulator: as a Linux program, or with BARE after boot.s.
 *
 * A job is int64s: its length in bytes, the errors, the scratch bytes, and the number of launches.
 * Each launch is its kernel, its numbers of buffers and of scalars, and then those. The buffers are
 * offsets into the job, which goes on with their contents. The whole job is given back.
 */
typedef long long i64;
typedef int (*Kernel)(void *const *buffers, const i64 *scalars, i64 begin, i64 end, char *scratch);

static void run(i64 *job) {
    i64 *launch = job + 4;
    for (i64 n = 0; n < job[3] && !job[1]; n++, launch += 3 + launch[1] + launch[2]) {
        i64 *buffers = launch + 3, *scalars = buffers + launch[1];
        for (i64 b = 0; b < launch[1]; b++) buffers[b] += (i64)job;
        if (scalars[0] > 0) job[1] = ((Kernel)launch[0])((void **)buffers, scalars + 3, 0, scalars[0], (char *)job + job[0]);
    }
}

#ifndef BARE
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    i64 head[3];
    fread(head, sizeof head, 1, stdin);
    i64 *job = aligned_alloc(512, head[0] + (head[2] | 511) + 1);
    __builtin_memcpy(job, head, sizeof head);
    fread(job + 3, job[0] - sizeof head, 1, stdin);
    run(job);
    return fwrite(job, job[0], 1, stdout) != 1;
}
#else
/* libc's own need its start-up code. */
void *memcpy(void *to, const void *from, unsigned long n) {
    void *at = to;
    __asm__ volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(n) : : "memory");
    return to;
}

void *memset(void *to, int byte, unsigned long n) {
    void *at = to;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(n) : "a"(byte) : "memory");
    return to;
}

static void send(short port, char byte) { __asm__ volatile("out %0, %1" : : "a"(byte), "d"(port)); }

static void wait_for_disk(int status) {
    unsigned char seen;
    do __asm__ volatile("in %1, %0" : "=a"(seen) : "d"((short)0x1f7));
    while ((seen & 0x88) != status);
}

static void write_sector(i64 number, const char *from) {
    i64 words = 256;
    send(0x1f2, 1);
    for (int byte = 0; byte < 4; byte++) send(0x1f3 + byte, (number | 0xe0000000) >> 8 * byte);
    send(0x1f7, 0x30);
    wait_for_disk(8);
    __asm__ volatile("rep outsw" : "+S"(from), "+c"(words) : "d"((short)0x1f0) : "memory");
    wait_for_disk(0);
}

extern struct { void **place; i64 kind; void *(*choose)(void); } __rela_iplt_start[], __rela_iplt_end[];
extern char _end[];

/* The job follows the program. It is written back to the start of the disk. */
int main(void) {
    for (__auto_type each = __rela_iplt_start; each < __rela_iplt_end; each++) *each->place = each->choose();
    i64 *job = (i64 *)(((i64)_end + 511) & -512);
    run(job);
    for (i64 sector = 0; sector < job[0] / 512; sector++) write_sector(sector, (char *)job + 512 * sector);
    for (const char *letter = "Shutdown";; letter++) send(0x8900, *letter);
}
#endif
