package record

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
)

// maxLine is far above a step of hundreds of services.
const maxLine = 16 << 20

var errNotRecording = errors.New("this is not a recording: make one with `tailor run --record` or `tailor sim --record`")

// Is reports whether the file at path starts as a recording does.
func Is(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // a pipe must not hold it up
	if err != nil {
		return false
	}
	defer file.Close()
	start := make([]byte, len(magic))
	_, err = file.ReadAt(start, 0)
	return err == nil && string(start) == magic
}

// Read passes each entry to visit, starting with a Run. It overlooks a broken line at the end of a run,
// which is what a crash leaves and what a running agent's file can look like.
func Read(r io.Reader, visit func(*Entry)) error {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, maxLine)
	var broken error
	started := false
	for number := 1; lines.Scan(); number++ {
		line := lines.Bytes()
		header := bytes.HasPrefix(line, []byte(magic))
		switch {
		case len(line) == 0:
			continue
		case !started && !header:
			return errNotRecording
		case broken != nil && !header:
			return broken
		}
		var entry Entry
		err := json.Unmarshal(line, &entry)
		if header && entry.Version != 0 && entry.Version != formatVersion {
			return fmt.Errorf("line %d: the run has format version %d and this tailor reads version %d: use the tailor that wrote it",
				number, entry.Version, formatVersion)
		}
		if broken = nil; err != nil || header != (entry.Run != nil) {
			broken = fmt.Errorf("line %d is damaged: delete it to read the rest", number)
			continue
		}
		started = true
		visit(&entry)
	}
	if err := lines.Err(); err != nil || started {
		return err
	}
	return errNotRecording
}
