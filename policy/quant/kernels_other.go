//go:build !amd64

package quant

var round, multiply = roundGo, multiplyGo
