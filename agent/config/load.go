package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/spf13/pflag"
	"github.com/spf13/viper"
	"go.yaml.in/yaml/v3"

	"tailor/internal/cgroupfs"
	"tailor/internal/textfile"
)

// MaxSize bounds a config file. It is room for several thousand services.
const MaxSize = 1 << 20

// defaults lists the keys that the environment and flags can set, as TAILOR_STATE_DIR and --state-dir.
var defaults = map[string]any{
	"batch_floor": 0, "reserved_cpus": "", "idle_class": true,
	"policy": "dqn", "model": "", "interval": "0s", "guard": true,
	"state_dir": DefaultStateDir, "listen": defaultListen,
}

// Load reads and checks a config. flags may be nil. Cgroups need not exist.
func Load(path string, flags *pflag.FlagSet, mounts cgroupfs.Mounts) (*Config, error) {
	text, err := read(path)
	if err != nil {
		return nil, err
	}
	c, err := parse(text, flags, mounts)
	if err != nil {
		return nil, fmt.Errorf("config %s: %w", path, err)
	}
	return c, nil
}

// StateDir returns the state_dir of a config and looks at nothing else, so that a mistake elsewhere
// cannot stand in the way of a restore. The file at DefaultPath need not exist.
func StateDir(path string, flags *pflag.FlagSet) (string, error) {
	text, err := read(path)
	if err != nil && (path != DefaultPath || !errors.Is(err, fs.ErrNotExist)) {
		return "", err
	}
	settings, err := layer(text, flags)
	if err != nil {
		return "", fmt.Errorf("config %s: %w: mend it, or give --state-dir and no config", path, err)
	}
	return settings.GetString("state_dir"), nil
}

func read(path string) ([]byte, error) {
	text, err := textfile.Read(path, MaxSize)
	if err != nil {
		return nil, fmt.Errorf("read the config: %w", err)
	}
	return text, nil
}

func parse(text []byte, flags *pflag.FlagSet, mounts cgroupfs.Mounts) (*Config, error) {
	settings, err := layer(text, flags)
	if err != nil {
		return nil, err
	}
	c := new(Config)
	if err := decode(settings, c); err != nil {
		return nil, err
	}
	if err := c.check(mounts); err != nil {
		return nil, err
	}
	return c, nil
}

// layer puts the environment and the flags over the file.
func layer(text []byte, flags *pflag.FlagSet) (*viper.Viper, error) {
	file, err := parseYAML(text)
	if err != nil {
		return nil, err
	}
	settings := viper.New()
	settings.SetEnvPrefix("tailor")
	settings.AllowEmptyEnv(true)
	err = settings.MergeConfigMap(file)
	for key, value := range defaults {
		settings.SetDefault(key, value)
		err = errors.Join(err, settings.BindEnv(key))
		if flags == nil {
			continue
		}
		if flag := flags.Lookup(strings.ReplaceAll(key, "_", "-")); flag != nil {
			err = errors.Join(err, settings.BindPFlag(key, flag))
		}
	}
	return settings, err
}

// parseYAML differs from viper's own reading in that it does not pass over a second document.
func parseYAML(text []byte) (settings map[string]any, _ error) {
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document any
		err := documents.Decode(&document)
		keys, isMap := document.(map[string]any)
		switch {
		case errors.Is(err, io.EOF):
			return settings, nil
		case err != nil && bytes.Contains(text, []byte("\n\t")):
			return nil, fmt.Errorf("%w: indent with spaces, since YAML forbids tabs", err)
		case err != nil:
			return nil, err
		case document == nil:
		case !isMap:
			return nil, errors.New("it must consist of keys, such as services and batch")
		case settings != nil:
			return nil, errors.New("it holds several YAML documents: remove the --- between them")
		default:
			settings = keys
		}
	}
}
