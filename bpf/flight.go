package bpf

import (
	"sync/atomic"
	"time"
)

const (
	coarseCells = len(socketsShard{}.Coarse)
	tickBits    = 40
	tickMask    = 1<<tickBits - 1
)

// flight is what a reader knows of the requests that are unanswered.
type flight struct {
	inFlight, overdue int

	// The kernel only counts untimed requests. None of them is younger than untimedAt, and those that
	// have been given up are forgotten.
	untimedBegun uint64
	untimedAt    time.Duration
	forgotten    int

	// Where the user has set a ceiling, long polls are expected. A request is taken for one, and parked,
	// once later requests have been answered on time.
	expectsPolls      bool
	parked, lingering cohort
}

// cohort is the requests that arrived before a time. The cell of that time also holds later ones.
type cohort struct {
	before time.Duration
	inCell int
}

// readInFlight keeps the last figures if a shard never holds still.
func (r *reader) readInFlight(now time.Duration) {
	horizon := max(now-time.Duration(r.settings.Ceiling), r.parked.before)
	young, old, ok := r.countSince(horizon, now)
	if !ok {
		return
	}
	if shift := r.settings.CoarseShift; r.parked.before>>shift == horizon>>shift {
		r.parked.inCell = min(r.parked.inCell, old)
		old -= r.parked.inCell
	}
	untimed := r.countUntimed(horizon, now)
	r.inFlight, r.overdue = young+old+untimed, old+untimed
	if now-r.untimedAt <= time.Duration(r.settings.Target) {
		r.overdue = min(old+untimed, old*max(int(r.settings.Period), 1))
	}
}

// parkOvertaken leaves out the requests that the replies of this interval have overtaken.
func (r *reader) parkOvertaken(traffic *Traffic, now time.Duration) {
	target := time.Duration(r.settings.Target)
	late := traffic.Latency.Above(target) + float64(traffic.AboveCeiling)
	if onTime := float64(traffic.Latency.Count()+traffic.AboveCeiling) - late; onTime > late {
		// Those that came since the last read may be the first of a stall, which the next read will show.
		r.parked = r.lingering
		r.readInFlight(now)
		r.overdue = 0
	}
	if _, old, ok := r.countSince(now-target, now); ok {
		r.lingering = cohort{now - target, old}
	}
}

func (r *reader) countUntimed(horizon, now time.Duration) int {
	// In this order, a request that is seen to end has been seen to begin.
	var begun, ended uint64
	for i := range r.shards {
		ended += atomic.LoadUint64(&r.shards[i].Events.UntimedEnded)
	}
	for i := range r.shards {
		begun += atomic.LoadUint64(&r.shards[i].Events.UntimedBegun)
	}
	if begun != r.untimedBegun {
		r.untimedBegun, r.untimedAt = begun, now
	}
	unanswered := int(begun - ended)
	if r.untimedAt < horizon || unanswered < r.forgotten {
		r.forgotten = unanswered
	}
	return unanswered - r.forgotten
}

// countSince counts the timed requests that arrived from the horizon's cell on, within the target and beyond.
func (r *reader) countSince(horizon, now time.Duration) (young, old int, ok bool) {
	var youngSum, oldSum uint64
	for i := range r.shards {
		shardYoung, shardOld, ok := r.sumCells(&r.shards[i], uint64(max(horizon, 0)), uint64(now))
		if !ok {
			return 0, 0, false
		}
		youngSum, oldSum = youngSum+shardYoung, oldSum+shardOld
	}
	return max(int(int64(youngSum)>>tickBits), 0), max(int(int64(oldSum)>>tickBits), 0), true
}

// sumCells leaves counts in the high bits, where they wrap as they do in the kernel.
func (r *reader) sumCells(shard *socketsShard, horizon, now uint64) (young, old uint64, ok bool) {
	fineShift, coarseShift := r.settings.FineShift%64, r.settings.CoarseShift%64
	firstYoung := (now - min(now, r.settings.Target)) >> fineShift
	firstCoarse := horizon >> coarseShift
	firstFine := firstCoarse << coarseShift >> fineShift
	for range 16 {
		version := atomic.LoadUint32(&shard.Version)
		young, old = 0, 0
		for i := range shard.Fine {
			switch cell := atomic.LoadUint64(&shard.Fine[i]); {
			case cell&tickMask < firstFine:
			case cell&tickMask < firstYoung:
				old += cell &^ tickMask
			default:
				young += cell &^ tickMask
			}
		}
		for i := range shard.Coarse {
			if cell := atomic.LoadUint64(&shard.Coarse[i]); cell&tickMask >= firstCoarse {
				old += cell &^ tickMask
			}
		}
		if version%2 == 0 && version == atomic.LoadUint32(&shard.Version) {
			return young, old, true
		}
	}
	return 0, 0, false
}
