package scenario

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"tailor/internal/textfile"
)

// MaxTraceSize bounds a trace file. It is room for a week at one line a second.
const MaxTraceSize = 16 << 20

// Trace is a recorded arrival rate.
type Trace []Segment

// ReadTrace reads a file with a rate on each line, for one second each, or with rate,seconds pairs.
// Blank lines, # comments and headings are passed over.
func ReadTrace(path string) (Trace, error) {
	text, err := textfile.Read(path, MaxTraceSize)
	if err != nil {
		return nil, fmt.Errorf("read the trace: %w", err)
	}
	trace, err := parseTrace(string(text))
	if err != nil {
		return nil, fmt.Errorf("trace %s: %w", path, err)
	}
	return trace, nil
}

func parseTrace(text string) (Trace, error) {
	var trace Trace
	var header []string
	columns := 0
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n") {
		if !spreadsheetError.MatchString(line) {
			line, _, _ = strings.Cut(line, "#")
		}
		cells := splitCells(line)
		if len(cells) == 0 {
			continue
		}
		if trace == nil && isHeading(cells) {
			header = cells
			if err := checkHeader(header); err != nil {
				return nil, fmt.Errorf("line %d: %w", i+1, err)
			}
			continue
		}
		if trace == nil {
			columns = len(cells)
		}
		rate, length, err := parseRow(cells, columns, header)
		if err != nil {
			return nil, fmt.Errorf("line %d, %.40q: %w", i+1, strings.TrimSpace(line), err)
		}
		trace = append(trace, Segment{rate, trace.Duration() + length})
		if trace.Duration() > longestRun {
			return nil, fmt.Errorf("line %d: it runs past %v, the longest that can be simulated: shorten it", i+1, longestRun)
		}
	}
	if trace.peak() == 0 {
		return nil, errors.New("it has no rate above zero: write one rate on each line, or rate,seconds pairs")
	}
	return trace, nil
}

// splitCells splits at a spreadsheet's semicolons or tabs where the line has them, so that a comma
// inside a cell is reported instead of being taken for a column.
func splitCells(line string) []string {
	separators := ","
	if strings.ContainsAny(strings.TrimSpace(line), ";\t") {
		separators = ";\t"
	}
	cells := strings.Split(strings.Map(func(r rune) rune {
		if strings.ContainsRune(separators, r) {
			return '\n'
		}
		return r
	}, line), "\n")
	for i, cell := range cells {
		cells[i] = strings.TrimFunc(cell, func(r rune) bool { return r == '"' || unicode.IsSpace(r) })
	}
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	for len(cells) > 0 && cells[0] == "" {
		cells = cells[1:]
	}
	return cells
}

// spreadsheetError is a failed formula, such as #N/A or #DIV/0!, which must not pass for a comment.
var spreadsheetError = regexp.MustCompile(`(^|[,;\t"])#(N/A|[A-Z/0]+[!?])`)

// isHeading reports whether a row is all words, as a title or the names of the columns are.
func isHeading(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool {
		_, err := strconv.ParseFloat(cell, 64)
		return err == nil || cell != "" && strings.ContainsAny(cell[:1], "0123456789#")
	})
}

// checkHeader catches the common export that has the time first, which would otherwise read as rates.
func checkHeader(header []string) error {
	first := strings.ToLower(header[0])
	for _, word := range []string{"time", "sec", "dur", "date"} {
		if len(header) > 1 && (strings.HasPrefix(first, word) || first == "t") {
			return fmt.Errorf("the first column is %.40q, but must be the rate, then how many seconds it lasts", header[0])
		}
	}
	return nil
}

func parseRow(cells []string, columns int, header []string) (rate float64, length time.Duration, err error) {
	if len(cells) > 2 || len(cells) != columns || header != nil && len(cells) != len(header) {
		return 0, 0, errors.New("write a rate on every line, or rate,seconds on every line, with no comma inside a number")
	}
	numbers := [2]float64{0, 1}
	for i, cell := range cells {
		numbers[i], err = strconv.ParseFloat(cell, 64)
		if err != nil || !(numbers[i] >= 0) || math.IsInf(numbers[i], 0) {
			return 0, 0, fmt.Errorf("%.40q is not a number of 0 or more: write it like 1200 or 0.5", cell)
		}
	}
	if numbers[1] < time.Millisecond.Seconds() || numbers[1] > longestRun.Seconds() {
		return 0, 0, fmt.Errorf("a rate must last from 0.001 to %.0f seconds", longestRun.Seconds())
	}
	return numbers[0], time.Duration(numbers[1] * float64(time.Second)), nil
}

// Duration returns the length of the trace.
func (t Trace) Duration() time.Duration {
	if len(t) == 0 {
		return 0
	}
	return t[len(t)-1].End
}

func (t Trace) peak() (peak float64) {
	for _, segment := range t {
		peak = max(peak, segment.Rate)
	}
	return peak
}

func (t Trace) scaled(peak float64) []Segment {
	segments, highest := make([]Segment, len(t)), t.peak()
	for i, segment := range t {
		segments[i] = Segment{segment.Rate / max(highest, math.SmallestNonzeroFloat64) * peak, segment.End}
	}
	return segments
}

// Follow makes every service's load follow a trace, and the run as long as it is.
func (s *Scenario) Follow(trace Trace) {
	s.Duration = trace.Duration()
	for i := range s.Services {
		s.Services[i].Load.Follow(trace)
	}
}

// Part returns the stretch of a trace that begins at from.
func (t Trace) Part(from, length time.Duration) (part Trace) {
	for _, segment := range t {
		if segment.End > from && part.Duration() < length {
			part = append(part, Segment{segment.Rate, min(segment.End-from, length)})
		}
	}
	return part
}
