# A PC's boot sector, for Bochs. It turns on 64-bit mode and AVX-512, reads the rest of the disk to
# where guest.c is linked, and jumps there. The disk's length and the entry are filled in at its end.
        .code16
        cli
        xor %ax, %ax
        mov %ax, %ds
        mov %ax, %es
        in $0x92, %al                   # addresses above 1 MiB
        or $2, %al
        out %al, $0x92
        mov $0x1000, %di                # page tables, which map the first GiB to itself
        mov $0x1800, %cx
        xor %ax, %ax
        rep stosw
        movw $0x2003, 0x1000
        movw $0x3003, 0x2000
        mov $0x3000, %di
        mov $0x83, %eax
1:      mov %eax, (%di)
        add $0x200000, %eax
        add $8, %di
        cmp $0x4000, %di
        jne 1b
        mov $0x1000, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              # PAE, SSE and XSAVE
        mov %eax, %cr4
        mov $0xc0000080, %ecx           # long mode
        rdmsr
        or $0x100, %eax
        wrmsr
        lgdt table
        mov $0x80000023, %eax           # paging and protection
        mov %eax, %cr0
        ljmp $8, $long_mode

        .code64
long_mode:
        xor %ecx, %ecx                  # the registers of x87, SSE, AVX and AVX-512
        xor %edx, %edx
        mov $0xe7, %eax
        xsetbv
        mov $0xc0000100, %ecx           # room for libm's errno
        mov $0x90000, %eax
        wrmsr
        mov $0x400000, %edi
        mov %edi, %esp
        mov $1, %ebx
1:      mov $0x1f2, %dx                 # one sector, whose number is in ebx
        mov $1, %al
        out %al, %dx
        mov %ebx, %eax
        or $0xe0000000, %eax
2:      inc %dx
        out %al, %dx
        shr $8, %eax
        cmp $0x1f6, %dx
        jne 2b
        inc %dx
        mov $0x20, %al
        out %al, %dx
2:      in %dx, %al
        and $0x88, %al
        cmp $8, %al
        jne 2b
        mov $0x1f0, %dx
        mov $256, %ecx
        rep insw
        inc %ebx
        cmp sectors, %ebx
        jb 1b
        mov entry, %eax
        call *%rax

segments: .quad 0, 0x00209a0000000000
table:  .word 15
        .long segments
        .org 502
sectors: .long 0
entry:  .long 0
        .word 0xaa55
