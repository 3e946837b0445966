package adapt

import (
	"math"
	"time"

	"gonum.org/v1/gonum/stat"

	"tailor/policy/model"
)

const (
	// turn is how long each side of a trial is in control at a time.
	turn = 20 * time.Second
	// A trial takes from fewestRounds to mostRounds, each of a turn for both sides.
	fewestRounds, mostRounds = 6, 60
	// missPrice is what it costs to miss every window, in usual margins withheld from batch.
	missPrice = 25
	// tolerated is the share of windows that a winner may miss even if the loser missed fewer.
	tolerated = 0.005
	// confidence is how many standard errors a win takes. It is high because the result is looked at often.
	confidence = 3
)

// The sides of a trial.
const (
	incumbent = iota
	challenger
)

// trial compares two networks on the live host. They take turns, so both meet much the same load.
type trial struct {
	model  *model.Model // the challenger
	orders [2]*orders
	side   int
	round  [2]score
	total  [2]score
	leads  []float64 // of the challenger, in each round
}

type result int

const (
	undecided result = iota
	won
	lost
)

func (s *score) cost() float64 {
	return s.withheld/max(s.intervals, 1) + missPrice*float64(s.Missed)/float64(max(s.Windows, 1))
}

// take counts a score. toss decides who goes first in a new round, so that no periodic load favours a side.
func (t *trial) take(s score, toss func() int) result {
	for side, o := range t.orders {
		if s.orders == o {
			t.round[side].add(s)
			t.total[side].add(s)
		}
	}
	// A challenger that does harm is stopped at once.
	if usual := float64(t.total[incumbent].Missed + 1); float64(t.total[challenger].Missed) > usual+math.Sqrt(2*usual-2) {
		return lost
	}
	switch {
	case t.round[t.side].elapsed < turn:
		return undecided
	case t.round[1-t.side].elapsed < turn:
		t.side = 1 - t.side
		return undecided
	}
	t.leads = append(t.leads, t.round[incumbent].cost()-t.round[challenger].cost())
	t.round, t.side = [2]score{}, toss()
	return t.judge()
}

func (t *trial) judge() result {
	rounds := float64(len(t.leads))
	if rounds < fewestRounds {
		return undecided
	}
	lead, deviation := stat.MeanStdDev(t.leads, nil)
	// Misses are rare, so a bolder network looks better than it is. It is charged for one more.
	unseenMiss := missPrice / float64(max(t.total[challenger].Windows, 1))
	harmless := t.total[challenger].Missed <= max(t.total[incumbent].Missed, int(tolerated*float64(t.total[challenger].Windows)))
	switch doubt := confidence * deviation / math.Sqrt(rounds); {
	case lead > doubt+unseenMiss && harmless:
		return won
	case rounds == mostRounds || lead+doubt/confidence < unseenMiss*rounds/mostRounds:
		return lost
	}
	return undecided
}
