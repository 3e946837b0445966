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

// Adds the pair of inputs in Y4, times their weights, to eight sums.
#define ACCUMULATE(offset, scratch, sums) \
	VPMOVSXBW offset(SI), scratch  \
	VPMADDWD  Y4, scratch, scratch \
	VPADDD    scratch, sums, sums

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
	ACCUMULATE(0, Y5, Y0)
	ACCUMULATE(16, Y6, Y1)
	ACCUMULATE(32, Y7, Y2)
	ACCUMULATE(48, Y8, Y3)
	ADDQ         $4, AX
	ADDQ         $64, SI
	DECQ         CX
	JNZ          nextPair

	FINISH(0, Y0)
	FINISH(32, Y1)
	FINISH(64, Y2)
	FINISH(96, Y3)
	ADDQ $128, DI
	ADDQ $block__size, BX
	DECQ DX
	JNZ  nextBlock

	VEXTRACTF128 $1, Y11, X0
	VMAXPS       X11, X0, X0
	VPSHUFD      $0x4e, X0, X1
	VMAXPS       X1, X0, X0
	VPSHUFD      $0xb1, X0, X1
	VMAXPS       X1, X0, X0
	VMOVSS       X0, peak+80(FP)
	VZEROUPPER
	RET
