package nn

import (
	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/blas32"
	"gonum.org/v1/gonum/blas/gonum"
)

// A tile of C stays in registers while a panel of B, which fits the first-level cache, streams past.
const (
	tileRows  = 4
	tileCols  = 2 * lanes
	panelRows = 256
)

func init() {
	if vectorised {
		blas32.Use(vectorBLAS{})
	}
}

// vectorBLAS is gonum's BLAS with a single-threaded AVX2 Sgemm, whose plain Go twin is gonum's own.
type vectorBLAS struct{ gonum.Implementation }

// strided is a matrix, possibly transposed, whose element i, j is data[i*row+j*col].
type strided struct {
	data     []float32
	row, col int
}

func newStrided(t blas.Transpose, data []float32, stride int) strided {
	if t == blas.NoTrans {
		return strided{data, stride, 1}
	}
	return strided{data, 1, stride}
}

func (s strided) from(i, j int) strided { return strided{s.data[i*s.row+j*s.col:], s.row, s.col} }

func (s strided) holds(rows, cols int) bool {
	return min(rows, cols, s.row, s.col) > 0 && (rows-1)*s.row+(cols-1)*s.col < len(s.data)
}

// Sgemm computes C = A×B or C += A×B itself, and leaves other products and bad arguments to gonum.
func (v vectorBLAS) Sgemm(tA, tB blas.Transpose, m, n, k int, alpha float32, a []float32, lda int,
	b []float32, ldb int, beta float32, c []float32, ldc int,
) {
	left, right, out := newStrided(tA, a, lda), newStrided(tB, b, ldb), strided{c, ldc, 1}
	if alpha != 1 || (beta != 0 && beta != 1) || !left.holds(m, k) || !right.holds(k, n) || !out.holds(m, n) {
		v.Implementation.Sgemm(tA, tB, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)
		return
	}
	var panel [panelRows][tileCols]float32
	for p := 0; p < k; p += panelRows {
		depth, accumulate := min(panelRows, k-p), beta == 1 || p > 0
		for j := 0; j < n; j += tileCols {
			cols := min(tileCols, n-j)
			pack(panel[:depth], right.from(p, j), cols)
			multiplyPanel(out.from(0, j), left.from(0, p), panel[:depth], m, cols, accumulate)
		}
	}
}

// pack copies the first columns of b into the panel.
func pack(panel [][tileCols]float32, b strided, cols int) {
	if b.col == 1 {
		for p := range panel {
			if cols == tileCols {
				source := [tileCols]float32(b.data[p*b.row:])
				panel[p] = source
			} else {
				copy(panel[p][:cols], b.data[p*b.row:])
			}
		}
		return
	}
	done := 0
	if cols == tileCols && len(panel) >= 4 {
		done = len(panel) &^ 3
		transposeAVX2(&panel[0][0], &b.data[0], b.col, done)
		transposeAVX2(&panel[0][lanes], &b.data[lanes*b.col], b.col, done)
	}
	for p := done; p < len(panel); p++ {
		for j := range cols {
			panel[p][j] = b.data[p+j*b.col]
		}
	}
}

// multiplyPanel computes a strip of c that is one panel wide.
func multiplyPanel(c, a strided, panel [][tileCols]float32, rows, cols int, accumulate bool) {
	var edge [tileRows][tileCols]float32
	for i := 0; i < rows; {
		height, aRow, cRow := tileRows, a.row, c.row
		if rows-i < tileRows {
			height, aRow, cRow = 1, 0, 0 // every row of the tile is the same one
		}
		if cols == tileCols {
			tileAVX2(&c.data[i*c.row], cRow, &a.data[i*a.row], aRow, a.col, panel, accumulate)
		} else {
			for r := range height {
				copy(edge[r][:cols], c.data[(i+r)*c.row:])
			}
			tileAVX2(&edge[0][0], tileCols, &a.data[i*a.row], aRow, a.col, panel, accumulate)
			for r := range height {
				copy(c.data[(i+r)*c.row:], edge[r][:cols])
			}
		}
		i += height
	}
}

// tileAVX2 stores in a tile of c, or adds to it, the product of tileRows rows of a and the panel.
//
//go:noescape
func tileAVX2(c *float32, cRow int, a *float32, aRow, aCol int, panel [][tileCols]float32, accumulate bool)

// transposeAVX2 copies eight rows of source into eight columns of a panel. Four must divide depth.
//
//go:noescape
func transposeAVX2(panel, source *float32, sourceRow, depth int)
