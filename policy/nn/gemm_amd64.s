#include "textflag.h"

// Adds one element of a, times the panel's row in Y8 and Y9, to a row of the tile.
#define MULTIPLY(element, scratch, left, right) \
	VBROADCASTSS element, scratch   \
	VFMADD231PS  Y8, scratch, left  \
	VFMADD231PS  Y9, scratch, right

// func tileAVX2(c *float32, cRow int, a *float32, aRow, aCol int, panel [][16]float32, accumulate bool)
TEXT ·tileAVX2(SB), NOSPLIT, $0-65
	MOVQ   c+0(FP), DI
	MOVQ   cRow+8(FP), R8
	MOVQ   a+16(FP), SI
	MOVQ   aRow+24(FP), R9
	MOVQ   aCol+32(FP), R10
	MOVQ   panel_base+40(FP), BX
	MOVQ   panel_len+48(FP), CX
	LEAQ   (R8)(R8*2), R11
	LEAQ   (R9)(R9*2), R12
	VXORPS Y0, Y0, Y0
	VXORPS Y1, Y1, Y1
	VXORPS Y2, Y2, Y2
	VXORPS Y3, Y3, Y3
	VXORPS Y4, Y4, Y4
	VXORPS Y5, Y5, Y5
	VXORPS Y6, Y6, Y6
	VXORPS Y7, Y7, Y7
	PCALIGN $64

next:
	VMOVUPS (BX), Y8
	VMOVUPS 32(BX), Y9
	MULTIPLY((SI), Y10, Y0, Y1)
	MULTIPLY((SI)(R9*4), Y11, Y2, Y3)
	MULTIPLY((SI)(R9*8), Y12, Y4, Y5)
	MULTIPLY((SI)(R12*4), Y13, Y6, Y7)
	LEAQ    (SI)(R10*4), SI
	ADDQ    $64, BX
	DECQ    CX
	JNZ     next

	CMPB   accumulate+64(FP), $0
	JEQ    store
	VADDPS (DI), Y0, Y0
	VADDPS 32(DI), Y1, Y1
	VADDPS (DI)(R8*4), Y2, Y2
	VADDPS 32(DI)(R8*4), Y3, Y3
	VADDPS (DI)(R8*8), Y4, Y4
	VADDPS 32(DI)(R8*8), Y5, Y5
	VADDPS (DI)(R11*4), Y6, Y6
	VADDPS 32(DI)(R11*4), Y7, Y7

store:
	VMOVUPS Y0, (DI)
	VMOVUPS Y1, 32(DI)
	VMOVUPS Y2, (DI)(R8*4)
	VMOVUPS Y3, 32(DI)(R8*4)
	VMOVUPS Y4, (DI)(R8*8)
	VMOVUPS Y5, 32(DI)(R8*8)
	VMOVUPS Y6, (DI)(R11*4)
	VMOVUPS Y7, 32(DI)(R11*4)
	VZEROUPPER
	RET

// func transposeAVX2(panel, source *float32, sourceRow, depth int)
TEXT ·transposeAVX2(SB), NOSPLIT, $0-32
	MOVQ panel+0(FP), DI
	MOVQ source+8(FP), SI
	MOVQ sourceRow+16(FP), R8
	MOVQ depth+24(FP), CX
	SHLQ $2, R8
	LEAQ (R8)(R8*2), R9
	LEAQ (SI)(R8*4), BX

next:
	// Rows 0 to 3 go in the low halves and rows 4 to 7 in the high ones: two 4×4 transposes at once.
	VMOVUPS     (SI), X0
	VMOVUPS     (SI)(R8*1), X1
	VMOVUPS     (SI)(R8*2), X2
	VMOVUPS     (SI)(R9*1), X3
	VINSERTF128 $1, (BX), Y0, Y0
	VINSERTF128 $1, (BX)(R8*1), Y1, Y1
	VINSERTF128 $1, (BX)(R8*2), Y2, Y2
	VINSERTF128 $1, (BX)(R9*1), Y3, Y3
	VUNPCKLPS   Y1, Y0, Y4
	VUNPCKHPS   Y1, Y0, Y5
	VUNPCKLPS   Y3, Y2, Y6
	VUNPCKHPS   Y3, Y2, Y7
	VUNPCKLPD   Y6, Y4, Y0
	VUNPCKHPD   Y6, Y4, Y1
	VUNPCKLPD   Y7, Y5, Y2
	VUNPCKHPD   Y7, Y5, Y3
	VMOVUPS     Y0, (DI)
	VMOVUPS     Y1, 64(DI)
	VMOVUPS     Y2, 128(DI)
	VMOVUPS     Y3, 192(DI)
	ADDQ        $16, SI
	ADDQ        $16, BX
	ADDQ        $256, DI
	SUBQ        $4, CX
	JNZ         next
	VZEROUPPER
	RET
