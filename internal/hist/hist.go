// Package hist is the latency histogram that the kernel programs, the simulator and the load
// generator share. Buckets are log-linear: from 512 ns up, none is wider than 1/32 of its value.
package hist

import (
	"iter"
	"math/bits"
	"time"
)

const (
	// UnitShift makes 16 ns the width of the narrowest buckets.
	UnitShift = 4
	// SubBits splits each power of two into 32 buckets.
	SubBits = 5
	// Buckets reaches 137 s; the last one also takes whatever is longer.
	Buckets = 29 << SubBits
)

// Index returns the bucket that holds d.
func Index(d time.Duration) int {
	units := uint64(max(d, 0)) >> UnitShift
	shift := max(bits.Len64(units)-SubBits-1, 0)
	return min(shift<<SubBits+int(units>>shift), Buckets-1)
}

// Lower returns the shortest duration in a bucket. Lower(i+1) is where bucket i ends.
func Lower(bucket int) time.Duration {
	shift := max(bucket>>SubBits-1, 0)
	return time.Duration(bucket-shift<<SubBits) << (shift + UnitShift)
}

// Histogram counts durations. The zero value is empty, and no method allocates.
type Histogram struct {
	total uint64
	// Only counts[first:end] can be nonzero, so a step touches few cache lines.
	first, end int
	counts     [Buckets]uint64
}

// Add counts one duration.
func (h *Histogram) Add(d time.Duration) { h.AddBucket(Index(d), 1) }

// AddBucket counts n durations in one bucket.
func (h *Histogram) AddBucket(bucket int, n uint64) {
	if n == 0 {
		return
	}
	if h.total == 0 {
		h.first = bucket
	}
	h.first, h.end = min(h.first, bucket), max(h.end, bucket+1)
	h.counts[bucket] += n
	h.total += n
}

// Merge adds the counts of other.
func (h *Histogram) Merge(other *Histogram) {
	for bucket, n := range other.All() {
		h.AddBucket(bucket, n)
	}
}

// Reset empties the histogram.
func (h *Histogram) Reset() {
	clear(h.counts[h.first:h.end])
	h.total, h.first, h.end = 0, 0, 0
}

// Count returns how many durations were added.
func (h *Histogram) Count() uint64 { return h.total }

// All yields each occupied bucket and its count, shortest first.
func (h *Histogram) All() iter.Seq2[int, uint64] {
	return func(yield func(int, uint64) bool) {
		for bucket := h.first; bucket < h.end; bucket++ {
			if n := h.counts[bucket]; n != 0 && !yield(bucket, n) {
				return
			}
		}
	}
}

// Percentile returns the duration that p percent of the counts do not exceed, interpolated within
// its bucket, or 0 when the histogram is empty.
func (h *Histogram) Percentile(p float64) time.Duration {
	rank := float64(h.total) * p / 100
	for bucket, n := range h.All() {
		if rank <= float64(n) || bucket == h.end-1 {
			width := Lower(bucket+1) - Lower(bucket)
			return Lower(bucket) + time.Duration(float64(width-1)*min(rank/float64(n), 1))
		}
		rank -= float64(n)
	}
	return 0
}

// Above estimates how many durations exceed limit, sharing out the bucket that holds it.
func (h *Histogram) Above(limit time.Duration) float64 {
	edge := Index(limit)
	if edge >= h.end {
		return 0
	}
	var beyond uint64
	for _, n := range h.counts[max(edge+1, h.first):h.end] {
		beyond += n
	}
	share := float64(max(Lower(edge+1)-1-limit, 0)) / float64(Lower(edge+1)-Lower(edge))
	return float64(beyond) + share*float64(h.counts[edge])
}
