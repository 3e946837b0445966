package textfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestEveryEncodingGivesTheSameText(t *testing.T) {
	for name, saved := range map[string]string{
		"UTF-8":          "4µs",
		"UTF-8 with BOM": "\xef\xbb\xbf4µs",
		"UTF-16LE":       "\xff\xfe4\x00\xb5\x00s\x00",
		"UTF-16BE":       "\xfe\xff\x004\x00\xb5\x00s",
	} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(saved), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := Read(path, int64(len(saved))); err != nil || string(got) != "4µs" {
			t.Errorf("%s: got %q, %v", name, got, err)
		}
	}
}

func TestEndlessFileIsRefused(t *testing.T) {
	if _, err := Read("/dev/zero", 100); err == nil || !strings.Contains(err.Error(), "larger than 100 bytes") {
		t.Errorf("got %v", err)
	}
}
