/* The vector registers that the code is built for. machine/processor.py is Python's view.
 *
 * Python plans for vectors of WIDEST_VECTOR bytes. Its plans hold for narrower ones too, which the
 * compiler's flags may force. Tests define VECTOR_BYTES and REGISTERS, to run another processor's
 * loops on this one.
 */
#ifndef TCOMPILE_PROCESSOR_H
#define TCOMPILE_PROCESSOR_H

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__) && defined(__FMA__)
#define NATIVE_BYTES 64
#elif defined(__AVX2__) && defined(__FMA__)
#define NATIVE_BYTES 32
#else
#define NATIVE_BYTES 16
#endif

#ifndef WIDEST_VECTOR
#define WIDEST_VECTOR 32
#endif
#ifndef VECTOR_BYTES
#define VECTOR_BYTES (WIDEST_VECTOR < NATIVE_BYTES ? WIDEST_VECTOR : NATIVE_BYTES)
#endif

#ifndef REGISTERS
#if NATIVE_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#endif

#endif
