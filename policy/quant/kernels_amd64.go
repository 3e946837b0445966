package quant

import "golang.org/x/sys/cpu"

var round, multiply = roundGo, multiplyGo

func init() {
	if cpu.X86.HasAVX2 {
		round, multiply = roundAVX2, multiplyAVX2
	}
}

func roundAVX2(dst []int16, values []float32, factor float32)

func multiplyAVX2(out []float32, blocks []block, in []int16, step, floor float32) (peak float32)
