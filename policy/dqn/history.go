package dqn

import (
	"cmp"
	"math"
	"time"

	"tailor/policy"
)

var (
	fastSpan    = span{400 * time.Millisecond, 5 * time.Second, 20}
	slowSpan    = span{2 * time.Second, 30 * time.Second, 200}
	settledSpan = span{10 * time.Second, 2 * time.Minute, 2000}
)

// How long each thing is remembered.
const (
	peakMemory   = 10 * time.Second
	rangeMemory  = 5 * time.Minute
	debtMemory   = 5 * time.Minute
	lessonMemory = time.Minute
	parkedMemory = 5 * time.Second
	recentMemory = 1500 * time.Millisecond
)

// history is what the policy remembers of one service. It makes a stream of noisy intervals into a state.
type history struct {
	now, fast, slow pool
	settled         pool // since the share last changed

	inFlight int
	// Requests that stay in flight whatever happens, such as long polls, are not a backlog.
	parked, backlog, overdue float64
	unseen                   float64 // the share of recent time without trustworthy latency

	peak       float64 // of the demand, fading
	busiest    float64 // the most CPUs that it has used, fading
	volatility float64 // how far the fast demand strays from the slow
	cost, cpi  extremes
	curve      curve
	// Fading sums of the squared change in arrivals from one interval to the next, and of what that would
	// be if requests came one by one.
	jitter, evenJitter float64

	stall               stall
	judge, lenientJudge policy.Judge
	verdict             policy.Verdict // of the window that the last interval ended, if it ended one
	debt                float64        // windows missed lately, other than by stalls
	caution             float64

	recentLate float64 // late requests in about one window
	pain       float64 // what the last interval's lateness cost, in missed windows
	// Fading sums of pain, and of pain times the margin and the ways that it was felt at.
	pains, painMargin, painWays float64
	mostCores, mostWays         float64 // held lately

	share                                 policy.Share
	age                                   time.Duration
	sinceChange, sinceGrowth, sinceShrink time.Duration
}

// extremes are the best and worst that a cost has been lately. They tell how much interference there
// is, and how much the present share keeps away.
type extremes struct{ lowest, highest float64 }

func (e *extremes) add(value, forget float64) {
	if value <= 0 {
		return
	}
	if e.lowest == 0 {
		e.lowest, e.highest = value, value
	}
	e.lowest, e.highest = min(value, e.lowest+forget*(value-e.lowest)), max(value, e.highest+forget*(value-e.highest))
}

func (h *history) add(obs *policy.Observation, service *policy.Service) {
	weight := func(memory time.Duration) float64 { return float64(obs.Elapsed) / float64(memory+obs.Elapsed) }
	h.noteShare(service.Share, obs.Elapsed)

	var interval pool
	bad, total := service.Bad()
	interval.read(service, bad, total, obs.Elapsed, h.inFlight)
	stalled := h.stall.add(h, &interval, obs, service)
	h.inFlight, h.verdict = service.InFlight, h.judge.Add(service.Target, bad, total, service.Overloaded, obs.Elapsed)
	owed := h.lenientJudge.Add(service.Target, bad*flag(!stalled), total, service.Overloaded, obs.Elapsed)
	h.debt += float64(owed.Missed) - weight(debtMemory)*h.debt
	if stalled {
		h.pain, h.curve.novel = 0, false // both are rewarded once
		return
	}
	before := h.now[sumArrivals]
	h.now = interval
	h.noteJitter(before, weight(lessonMemory/2))
	rate := h.slow.perSecond(sumArrivals)
	h.fast.add(&h.now, fastSpan, rate)
	h.slow.add(&h.now, slowSpan, rate)
	h.settled.add(&h.now, settledSpan, rate)

	h.parked = min(float64(service.Overdue), h.parked+weight(parkedMemory)*(float64(service.Overdue)-h.parked))
	h.overdue, h.backlog = float64(service.Overdue)-h.parked, max(float64(service.InFlight)-h.parked, 0)
	h.unseen -= weight(policy.QoSWindow) * h.unseen
	if service.Approximate || service.Overloaded {
		h.unseen += weight(policy.QoSWindow)
	}

	fast, slow := h.demand(&h.fast), h.demand(&h.slow)
	h.peak = max(fast, h.peak+weight(peakMemory)*(fast-h.peak))
	h.busiest = max(h.fast.perSecond(sumCPU), h.busiest*(1-weight(rangeMemory)))
	h.volatility += weight(lessonMemory/2) * (min(math.Abs(fast-slow)/spread(slow), 2) - h.volatility)
	if h.slow[sumFinished] >= slowSpan.requests/2 {
		h.cost.add(h.slow.perRequest(sumCPU), weight(rangeMemory))
	}
	h.cpi.add(h.fast.cpi(), weight(rangeMemory))

	h.curve.add(service.Share.Ways, h.effort(), h.age)
	h.notePain(service, weight(recentMemory))
	h.caution = caution(obs.Cores, slow, h.debt+h.foreboding(service))
	kept, cores := 1-weight(lessonMemory), float64(obs.WholeCores(service.Share.Cores))
	felt := min(h.pain, 1) + 1e-12
	h.pains = h.pains*kept + felt
	h.painMargin = h.painMargin*kept + felt*squash((cores-fast)/spread(fast))
	h.painWays = h.painWays*kept + felt*float64(service.Share.Ways)
	h.mostCores = max(cores, cores+kept*(h.mostCores-cores))
	h.mostWays = max(float64(service.Share.Ways), h.mostWays*kept+(1-kept)*float64(service.Share.Ways))
}

// noteShare sees every change, whether the policy, the guard or another service's need made it.
func (h *history) noteShare(share policy.Share, elapsed time.Duration) {
	if h.age == 0 {
		h.share, h.sinceGrowth = share, restAfterGrowth
	}
	if share.Cores > h.share.Cores || share.Ways > h.share.Ways {
		h.sinceGrowth = 0
	}
	if share.Cores < h.share.Cores || share.Ways < h.share.Ways {
		h.sinceShrink = 0
	}
	if share != h.share {
		h.share, h.sinceChange, h.settled = share, 0, pool{}
	}
	h.age += elapsed
	h.sinceChange += elapsed
	h.sinceGrowth += elapsed
	h.sinceShrink += elapsed
}

// noteJitter bounds each term, so that a step in the load is not taken for bursts.
func (h *history) noteJitter(before, forget float64) {
	change, even := h.now[sumArrivals]-before, h.now[sumArrivals]+before
	h.jitter += min(change*change, 20*even) - forget*h.jitter
	h.evenJitter += even + 1e-9 - forget*h.evenJitter
}

// notePain charges late requests by how near they bring a window to missing. A trickle within the
// budget is nearly free, a burst that fills it costs one window, and more costs little more.
func (h *history) notePain(service *policy.Service, fading float64) {
	hurt := func(late float64) float64 {
		used := late / h.breakingPoint(service)
		if used < 1 {
			return used * used
		}
		return 1 + math.Log(used)/2
	}
	before := h.recentLate * (1 - fading)
	if before < 1e-9 {
		before = 0
	}
	h.recentLate = before + h.now[sumOver+lateMark]
	h.pain = hurt(h.recentLate) - hurt(before)
}

// nearTarget reports whether requests have lately been late, or nearly so, often enough to matter.
func (h *history) nearTarget(service *policy.Service) bool {
	return h.recentLate > h.breakingPoint(service)/4 || h.slow.perRequest(sumOver+nearMark) > service.Target.Budget()
}

// inDanger reports that the service has missed a window in the last few minutes, or is close to it.
func (h *history) inDanger(service *policy.Service) bool {
	return h.debt > 0.5 || h.recentLate > h.breakingPoint(service)/2 || h.slow.perRequest(sumOver+closeMark) > service.Target.Budget()
}

// effort is what work costs now: cycles for an instruction where they are counted, or else CPU time for a request.
func (h *history) effort() float64 {
	return cmp.Or(h.fast.cpi(), h.fast.perRequest(sumCPU))
}

// breakingPoint is how many late requests make a window miss.
func (h *history) breakingPoint(service *policy.Service) float64 {
	return max(service.Target.Budget()*h.slow.perSecond(sumArrivals)*policy.QoSWindow.Seconds()+0.5, 1)
}

// demand is the CPUs that the arrivals in a pool call for. It passes the CPU use when requests pile up.
func (h *history) demand(p *pool) float64 {
	used := p.perSecond(sumCPU)
	if h.slow[sumFinished] < 1 {
		return used
	}
	called := p.perSecond(sumArrivals) * h.slow.perRequest(sumCPU)
	return min(max(used, called), 4*used+1)
}

// spread is how many CPUs a demand swings by, as requests arrive at random. Spare cores counted in it
// mean about the same on a service of any size.
func spread(demand float64) float64 { return math.Sqrt(demand + 0.25) }
