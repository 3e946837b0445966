#include "go_asm.h"
#include "textflag.h"

DATA ceiling<>(SB)/4, $1e18 // maxActivation
GLOBL ceiling<>(SB), RODATA|NOPTR, $4

// func roundAVX2(dst []int16, values []float32, factor float32)
TEXT ·roundAVX2(SB), NOSPLIT, $0-52
	MOVQ         dst_base+0(FP), DI
	MOVQ         values_base+24(FP), SI
	MOVQ         values_len+32(FP), CX
	VBROADCASTSS factor+48(FP), Y2

next:
	VMULPS    (SI), Y2, Y0
	VMULPS    32(SI), Y2, Y1
	VCVTPS2DQ Y0, Y0
	VCVTPS2DQ Y1, Y1
	VPACKSSDW Y1, Y0, Y0
	VPERMQ    $0xd8, Y0, Y0  // packing interleaves the halves
	VMOVDQU   Y0, (DI)
	ADDQ      $64, SI
	ADDQ      $32, DI
	SUBQ      $16, CX
	JNZ       next
	VZEROUPPER
	RET

// Adds the pair of inputs in Y4 times eight pairs of whole words, and times their high bytes alone.
#define ACCUMULATE(offset, words, high) \
	VMOVDQU  offset(SI), Y5   \
	VPSRAW   $8, Y5, Y6       \
	VPMADDWD Y4, Y5, Y5       \
	VPMADDWD Y4, Y6, Y6       \
	VPADDD   Y5, words, words \
	VPADDD   Y6, high, high

// Leaves the sums of the low bytes. The sums of the words may have wrapped, which does not change these.
#define SEPARATE(words, high) \
	VPSLLD $8, high, Y5      \
	VPSUBD Y5, words, words  \
	VPSUBD Y10, words, words

// Leaves in every lane of y the result of an operation over all its lanes.
#define REDUCE(operation, y) \
	VPERMQ    $0x4e, y, Y5 \
	operation Y5, y, y     \
	VPSHUFD   $0x4e, y, Y5 \
	operation Y5, y, y     \
	VPSHUFD   $0xb1, y, Y5 \
	operation Y5, y, y

// Turns eight sums into outputs, and raises the peaks in Y11.
#define FINISH(offset, sums) \
	VCVTDQ2PS sums, sums                            \
	VMULPS    (block_scales+offset)(BX), sums, sums \
	VMULPS    Y12, sums, sums                       \
	VADDPS    (block_bias+offset)(BX), sums, sums   \
	VMAXPS    Y13, sums, sums                       \
	VMINPS    Y14, sums, sums                       \
	VMAXPS    sums, Y11, Y11                        \
	VMOVUPS   sums, offset(DI)

// func multiplyAVX2(out []float32, blocks []block, in []int16, step, floor float32) (peak float32)
TEXT ·multiplyAVX2(SB), NOSPLIT, $0-84
	MOVQ         out_base+0(FP), DI
	MOVQ         blocks_base+24(FP), BX
	MOVQ         blocks_len+32(FP), DX
	VBROADCASTSS step+72(FP), Y12
	VBROADCASTSS floor+76(FP), Y13
	VBROADCASTSS ceiling<>(SB), Y14
	VXORPS       Y11, Y11, Y11

	// Y10 becomes the sum of the inputs times lowBias.
	MOVQ         in_base+48(FP), AX
	MOVQ         in_len+56(FP), CX
	MOVL         $const_lowBias, SI
	VMOVD        SI, X4
	VPBROADCASTW X4, Y4
	VPXOR        Y10, Y10, Y10

nextInputs:
	VPMADDWD (AX), Y4, Y5
	VPADDD   Y5, Y10, Y10
	ADDQ     $32, AX
	SUBQ     $16, CX
	JNZ      nextInputs
	REDUCE(VPADDD, Y10)

nextBlock:
	MOVQ  in_base+48(FP), AX
	MOVQ  block_weights(BX), SI
	MOVQ  block_weights+8(BX), CX
	VPXOR Y0, Y0, Y0
	VPXOR Y1, Y1, Y1
	VPXOR Y2, Y2, Y2
	VPXOR Y3, Y3, Y3
	PCALIGN $64

nextPair:
	VPBROADCASTD (AX), Y4
	ACCUMULATE(0, Y0, Y2)
	ACCUMULATE(32, Y1, Y3)
	ADDQ         $4, AX
	ADDQ         $64, SI
	DECQ         CX
	JNZ          nextPair

	SEPARATE(Y0, Y2)
	SEPARATE(Y1, Y3)
	FINISH(0, Y0)
	FINISH(32, Y1)
	FINISH(64, Y2)
	FINISH(96, Y3)
	ADDQ $128, DI
	ADDQ $block__size, BX
	DECQ DX
	JNZ  nextBlock

	REDUCE(VMAXPS, Y11)
	VMOVSS X11, peak+80(FP)
	VZEROUPPER
	RET
