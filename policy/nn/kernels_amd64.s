#include "go_asm.h"
#include "textflag.h"

// func keepWherePositiveAVX2(values, gates []float32)
TEXT ·keepWherePositiveAVX2(SB), NOSPLIT, $0-48
	MOVQ   values_base+0(FP), DI
	MOVQ   values_len+8(FP), CX
	MOVQ   gates_base+24(FP), SI
	XORQ   AX, AX
	VXORPS Y0, Y0, Y0

next:
	VCMPPS  $1, (SI)(AX*4), Y0, Y1 // 0 < gate
	VANDPS  (DI)(AX*4), Y1, Y1
	VMOVUPS Y1, (DI)(AX*4)
	ADDQ    $8, AX
	CMPQ    AX, CX
	JLT     next
	VZEROUPPER
	RET

// func adamUpdateAVX2(params, gradient, mean, square []float32, f *adamFactors)
TEXT ·adamUpdateAVX2(SB), NOSPLIT, $0-104
	MOVQ         params_base+0(FP), DI
	MOVQ         params_len+8(FP), CX
	MOVQ         gradient_base+24(FP), SI
	MOVQ         mean_base+48(FP), R8
	MOVQ         square_base+72(FP), R9
	MOVQ         f+96(FP), BX
	VBROADCASTSS adamFactors_scale(BX), Y8
	VBROADCASTSS adamFactors_floor(BX), Y9
	VBROADCASTSS adamFactors_beta1(BX), Y10
	VBROADCASTSS adamFactors_restBeta1(BX), Y11
	VBROADCASTSS adamFactors_beta2(BX), Y12
	VBROADCASTSS adamFactors_restBeta2(BX), Y13
	VBROADCASTSS adamFactors_rate(BX), Y14
	VBROADCASTSS adamFactors_epsilon(BX), Y7
	XORQ         AX, AX

next:
	VMOVUPS      (SI)(AX*4), Y0
	VFMADD213PS  Y9, Y8, Y0          // g
	VMULPS       (R8)(AX*4), Y10, Y1
	VFMADD231PS  Y0, Y11, Y1         // mean
	VMOVUPS      Y1, (R8)(AX*4)
	VMULPS       Y0, Y0, Y0
	VMULPS       (R9)(AX*4), Y12, Y2
	VFMADD231PS  Y0, Y13, Y2         // square
	VMOVUPS      Y2, (R9)(AX*4)
	VSQRTPS      Y2, Y2
	VADDPS       Y7, Y2, Y2
	VDIVPS       Y2, Y1, Y1
	VMOVUPS      (DI)(AX*4), Y3
	VFNMADD231PS Y1, Y14, Y3
	VMOVUPS      Y3, (DI)(AX*4)
	ADDQ         $8, AX
	CMPQ         AX, CX
	JLT          next
	VZEROUPPER
	RET
