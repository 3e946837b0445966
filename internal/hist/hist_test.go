package hist

import (
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"
)

var durations = rapid.Custom(func(t *rapid.T) time.Duration {
	return time.Duration(rapid.Int64Range(int64(time.Microsecond), int64(time.Minute)).Draw(t, "ns"))
})

func TestBucketsTileTheRangeAndAreNarrow(t *testing.T) {
	for bucket := range Buckets {
		lower, upper := Lower(bucket), Lower(bucket+1)
		if Index(lower) != bucket || Index(upper-1) != bucket {
			t.Fatalf("bucket %d spans [%v, %v) but they map to %d and %d", bucket, lower, upper, Index(lower), Index(upper-1))
		}
		if lower >= 512 && (upper-lower)*32 > lower {
			t.Fatalf("bucket %d is %v wide at %v", bucket, upper-lower, lower)
		}
	}
	if Index(-1) != 0 || Index(math.MaxInt64) != Buckets-1 {
		t.Error("durations out of range must land in the end buckets")
	}
}

func TestAgreesWithSorting(t *testing.T) {
	var whole, part Histogram
	rapid.Check(t, func(t *rapid.T) {
		whole.Reset()
		samples := rapid.SliceOfN(durations, 1, 200).Draw(t, "samples")
		for chunk := range slices.Chunk(samples, 7) {
			part.Reset()
			for _, d := range chunk {
				part.Add(d)
			}
			whole.Merge(&part)
		}
		slices.Sort(samples)

		p := rapid.Float64Range(1, 100).Draw(t, "percentile")
		want := samples[int(math.Ceil(float64(len(samples))*p/100))-1]
		if got := whole.Percentile(p); Index(got) != Index(want) {
			t.Fatalf("p%g = %v, want the bucket of %v", p, got, want)
		}

		limit := Lower(Index(durations.Draw(t, "limit"))+1) - 1
		within, _ := slices.BinarySearch(samples, limit+1)
		if got := whole.Above(limit); got != float64(len(samples)-within) {
			t.Fatalf("Above(%v) = %g, want %d", limit, got, len(samples)-within)
		}
	})
}
